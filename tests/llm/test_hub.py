import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from agentsched import InputError
from agentsched.authoring import fetch_model

COMMIT = "a" * 40
NEEDED = {
    "config.json": '{"architectures": ["LlamaForCausalLM"]}',
    "tokenizer_config.json": "{}",
    "chat_template.jinja": "chat",
    "tokenizer.json": "{ }",
    "model.safetensors.index.json": json.dumps(
        {"weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}}
    ),
    "model-1.safetensors": "one",
    "model-2.safetensors": "two",
}
GENERATION = {"generation_config.json": "{  }"}
UNNEEDED = ["data_config.json", "onnx/model.onnx", "onnx/config.json", "pytorch_model.bin"]

FETCH = """
import sys
from agentsched import InputError
from agentsched.authoring import fetch_model
if sys.argv[2] == "forbid":
    import os
    sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and os._exit(9))
try:
    print(fetch_model(sys.argv[1]))
except InputError as error:
    print("error:", error)
assert not {"torch", "transformers"} & set(sys.modules)
"""


class Hub(BaseHTTPRequestHandler):
    """Serves the model our/model. Like a mirror, it lists more files than it serves."""

    def do_GET(self):
        name = self.path.removeprefix("/our/model/resolve/main/")
        body = None if name in self.server.withheld else self.server.files.get(name)
        if self.path.split("?")[0] == "/api/models/our/model":
            siblings = [{"rfilename": file} for file in [*self.server.files, *UNNEEDED]]
            body = json.dumps({"id": "our/model", "siblings": siblings})
        data = (body or "").encode()
        self.send_response(403 if body is None else 200)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(data).hexdigest())
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.withheld = NEEDED | GENERATION, set()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def fetch(hub, tmp_path):
    """The client reads its settings at import, so each fetch is a process."""

    def run(name, network="allow", **settings):
        env = {k: v for k, v in os.environ.items() if not k.startswith("HF_") and "proxy" not in k.lower()}
        env |= {"HF_HOME": str(tmp_path), "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}"} | settings
        command = [sys.executable, "-c", FETCH, name, network]
        [line] = subprocess.run(
            command, env=env, capture_output=True, text=True, check=True
        ).stdout.splitlines()
        return line

    return run


def test_a_cut_download_resumes_and_then_needs_no_network(fetch, hub):
    hub.withheld = {"model-2.safetensors"}
    assert fetch("our/model") == (
        "error: cannot fetch model-2.safetensors of model 'our/model': the hub answered HTTP 403"
    )
    assert "HF_HUB_OFFLINE" in fetch("our/model", HF_HUB_OFFLINE="1")
    hub.withheld = set()
    folder = fetch("our/model")
    assert sorted(os.listdir(folder)) == sorted(hub.files)
    assert fetch("our/model", "forbid") == folder


def test_a_model_without_optional_files_loads_offline_with_no_marks_in_the_cache(fetch, hub, tmp_path):
    hub.files = NEEDED
    folder = fetch("our/model")
    assert sorted(os.listdir(folder)) == sorted(NEEDED)
    assert not list(tmp_path.rglob(".no_exist"))
    hub.shutdown()
    hub.server_close()
    assert fetch("our/model") == folder


def test_no_such_model(fetch):
    assert "no such model" in fetch("our/other")


def test_a_hub_out_of_reach(fetch, hub):
    hub.shutdown()
    hub.server_close()
    assert "download failed" in fetch("our/model")


def test_folders(tmp_path):
    for name, text in NEEDED.items():
        (tmp_path / name).write_text(text)
    assert fetch_model(str(tmp_path)) == tmp_path.resolve()
    for name in ("tokenizer.json", "model-2.safetensors", "config.json"):
        (tmp_path / name).unlink()
        with pytest.raises(InputError, match=f"has no {name}"):
            fetch_model(str(tmp_path))


@pytest.mark.parametrize(
    "name", ["", " ", "a b", "a/b/c", "./absent", "/absent", "a\nb", "a\0b", "x" * 999, __file__]
)
def test_malformed_names(name):
    with pytest.raises(InputError, match=r"\A[^\n]+\Z"):
        fetch_model(name)

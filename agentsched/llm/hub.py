"""Turns a model's name or folder into a folder that holds the whole model."""

from collections.abc import Iterable
from fnmatch import fnmatch
from pathlib import Path

from agentsched.core.errors import InputError
from agentsched.formats.json_values import read_object

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_TIMEOUT_S = 10
_SETTINGS = (
    "*config*.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.*",
    "additional_chat_templates/*",
    "modules.json",
)
# Any one of these sets of files makes a tokenizer.
_VOCABULARIES = (
    ("tokenizer.json",),
    ("tokenizer.model",),
    ("spiece.model",),
    ("sentencepiece.bpe.model",),
    ("vocab.txt",),
    ("vocab.json", "merges.txt"),
)
_WEIGHTS = ("model.safetensors.index.json", "model.safetensors", "model-*.safetensors")


def fetch_model(name_or_folder: str) -> Path:
    """The folder of a model. The network is used only for a name that is not completely cached."""
    if not name_or_folder.strip():
        raise InputError("the model's name is empty")
    try:
        folder = Path(name_or_folder).expanduser()
        is_folder, exists = folder.is_dir(), folder.exists()
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"model {name_or_folder!r} is neither a folder nor a model's name") from error
    if is_folder:
        return _checked(folder.resolve(), f"folder {name_or_folder!r}")
    if exists or name_or_folder.startswith(("/", ".", "~")):
        raise InputError(f"model {name_or_folder!r} is not a folder")

    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(name_or_folder)
    except ValueError as error:
        raise InputError(
            f"model {name_or_folder!r} is neither a folder nor a name such as {DEFAULT_MODEL}"
        ) from error
    return _cached(name_or_folder) or _checked(_download(name_or_folder), repr(name_or_folder))


def _checked(folder: Path, label: str) -> Path:
    if missing := _missing(folder):
        raise InputError(f"{label} does not hold a whole model: it has no {missing}")
    return folder


def _missing(folder: Path) -> str | None:
    """The first thing that a model needs and the folder lacks."""
    if not (folder / "config.json").is_file():
        return "config.json"
    if not (folder / "model.safetensors").is_file():
        index = folder / "model.safetensors.index.json"
        shards = read_object(index).get("weight_map") if index.is_file() else None
        if not shards or not isinstance(shards, dict):
            return "model.safetensors"
        for shard in sorted(set(map(str, shards.values()))):
            if not (folder / shard).is_file():
                return shard
    if not any(all((folder / name).is_file() for name in names) for names in _VOCABULARIES):
        return "tokenizer.json"
    return None


def _optional(folder: Path) -> list[str]:
    """The files that change a model's output and that a repository may still go without."""
    architectures = str(read_object(folder / "config.json").get("architectures"))
    generates = "CausalLM" in architectures or "LMHead" in architectures
    return ["tokenizer_config.json", *["generation_config.json"] * generates]


def _absence_mark(snapshot: Path, name: str) -> Path:
    """Where the Hugging Face cache notes that a revision has no such file."""
    return snapshot.parent.parent / ".no_exist" / snapshot.name / name


def _cached(name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(name, "config.json")
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    if _missing(folder):
        return None
    settled = all((folder / n).is_file() or _absence_mark(folder, n).exists() for n in _optional(folder))
    return folder if settled else None


def _wanted(files: Iterable[str]) -> list[str]:
    """The files to fetch. Those that `_missing` looks for come last, so a cut download never passes it."""
    listed = [f for f in files if "/" not in f or f.startswith(("additional_chat_templates/", "1_Pooling/"))]
    patterns = (*_SETTINGS, *(name for names in _VOCABULARIES for name in names), *_WEIGHTS)
    return list(dict.fromkeys(f for pattern in patterns for f in listed if fnmatch(f, pattern)))


def _download(name: str) -> Path:
    from huggingface_hub import HfApi, hf_hub_download

    try:
        # The listing is tried once, whereas a download retries for long when the hub is out of reach.
        listing = HfApi().model_info(name, timeout=_TIMEOUT_S).siblings or ()
        files = _wanted(entry.rfilename for entry in listing)
        if "config.json" not in files or not any(file.endswith(".safetensors") for file in files):
            raise InputError(f"model {name!r} has no config.json with safetensors weights")
        paths = {file: hf_hub_download(name, file) for file in files}
        folder = Path(paths["config.json"]).parent
        for absent in set(_optional(folder)) - set(files):
            mark = _absence_mark(folder, absent)
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()
    except InputError:
        raise
    except Exception as error:  # The client lets its HTTP library's errors through, and has changed library.
        raise InputError(f"cannot fetch model {name!r}: {_cause(error)}") from error
    return folder


def _cause(error: Exception) -> str:
    from huggingface_hub.errors import GatedRepoError, OfflineModeIsEnabled

    if isinstance(error, OfflineModeIsEnabled):
        return "it is not cached, and HF_HUB_OFFLINE is set"
    if isinstance(error, GatedRepoError):
        return "it is gated; accept its terms on the hub and run `hf auth login`"
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in (401, 403, 404):
        return f"there is no such folder, and the hub has no such model or denies access (HTTP {status})"
    detail = next(iter(str(error).strip().splitlines()), type(error).__name__)
    return f"it is not cached, and the download failed ({detail})"

import asyncio
import functools
import pickle
import re
import subprocess
import sys
import types
from pathlib import Path

import pytest

import agentsched as ags
from agentsched.api.discovery import discover


def test_run_stays_callable_and_importing_is_light():
    code = (
        "import sys, agentsched.run, agentsched as ags;"
        "print(callable(ags.run), {'ray', 'torch', 'numpy', 'matplotlib'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "True set()\n"


def in_a_new_process(code):
    return subprocess.check_output([sys.executable, "-c", code], text=True).strip()


def test_importing_the_package_loads_none_of_its_modules():
    code = "import sys, agentsched; print([name for name in sys.modules if name.startswith('agentsched.')])"
    assert in_a_new_process(code) == "[]"


def test_what_a_worker_imports_needs_no_pydantic():
    code = (
        "import sys, agentsched as ags, agentsched.authoring;"
        "ags.tool(abs), ags.local_path, ags.ToolError, ags.generate;"
        "print('pydantic' in sys.modules)"
    )
    assert in_a_new_process(code) == "False"


def test_discovery_finds_an_llm_call_whose_name_is_not_loaded_yet():
    code = (
        "import agentsched as ags; from agentsched.api.discovery import discover;"
        "print('generate' in vars(ags), discover(lambda prompt: ags.generate(prompt)).uses_llm)"
    )
    assert in_a_new_process(code) == "False True"


def test_every_public_name_is_listed_importable_and_typed():
    star = {}
    exec("from agentsched import *", star)
    typed = re.findall(r"import \w+ as (\w+)", Path(ags.__file__).read_text())
    assert set(ags.__all__) == set(typed) == star.keys() - {"__builtins__"} <= set(dir(ags))
    assert pickle.loads(pickle.dumps(ags)) is ags and not hasattr(ags, "tol")


def test_threads_are_only_for_idempotent_tools():
    with pytest.raises(ags.InputError, match="only with idempotent=True"):
        ags.tool(abs, releases_gil=True)


@pytest.mark.parametrize("call", [lambda: ags.tool(abs)(1), lambda: ags.generate("hi")])
def test_a_call_outside_an_agent_says_so(call):
    with pytest.raises(RuntimeError, match="only inside an agent"):
        asyncio.run(call())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"policy": "cmob"}, "Did you mean 'comb'"),
        ({"policy": ags.Comb}, "a policy object"),
        ({"cores": 100_000}, "can use only"),
        ({"reserve_cores": 100_000}, "leaves no core"),
        ({"b_cap": 2}, "an option of the policy"),
        ({"core": 1}, "Did you mean 'cores'"),
        ({"kind": "tpu"}, "unknown kind"),
        ({"inputs": "one question"}, "must be a list"),
    ],
)
def test_bad_arguments_are_refused_before_anything_starts(options, cause):
    with pytest.raises(ags.InputError, match=cause):
        ags.run(asyncio.sleep, **{"inputs": [0], **options})


first, second, third, fourth, unused = (ags.tool(abs, name=name) for name in "abcde")
TABLE = {"b": second}
module = types.ModuleType("toolbox")
module.third, module.unused = third, unused


async def helper(x):
    return await asyncio.gather(*(module.third(i) for i in x))


class Agent:
    def __init__(self):
        self.tool = fourth

    async def __call__(self, key, x):
        return await first(x), await TABLE[key](x), await helper(x), await self.tool(x)


def test_discovery_follows_helpers_modules_tables_and_objects():
    needs = discover(functools.partial(Agent(), "b"))
    assert sorted(tool.name for tool in needs.tools) == ["a", "b", "c", "d"]
    assert (needs.name, needs.uses_llm, needs.kind(None)) == ("Agent", False, "cpu")


def test_an_agent_that_only_calls_the_llm_is_gpu_heavy():
    async def talk(prompt):
        return await ags.generate(prompt)

    assert discover(talk).kind(None) == "gpu"

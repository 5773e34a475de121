"""The choice, made once per process, of what computes attention on the CPU."""

import functools
import importlib
import os
from dataclasses import dataclass
from types import ModuleType

from agentsched.core.errors import InputError

ISA_VARIABLE = "AGENTSCHED_ISA"


@dataclass(frozen=True)
class Backend:
    """The compiled extension with one of its instruction sets; without `extension`, SDPA."""

    name: str
    extension: ModuleType | None = None
    isa: str = ""


@functools.cache
def backend() -> Backend:
    """The widest instruction set that this CPU runs, unless AGENTSCHED_ISA names another."""
    # Torch first: the extension then binds to the OpenMP runtime that torch has loaded.
    importlib.import_module("torch")
    wanted = os.environ.get(ISA_VARIABLE, "").strip().lower()
    if wanted == "sdpa":
        return Backend(f"sdpa ({ISA_VARIABLE}=sdpa)")
    try:
        extension = importlib.import_module("agentsched.attention._kernel")
    except ModuleNotFoundError:
        return Backend("sdpa (the kernel is not built)")
    except ImportError as error:
        return Backend(f"sdpa (the kernel does not load: {error})")
    supported = extension.supported_isas()
    isa = wanted or supported[0]
    if isa not in supported:
        choices = ", ".join([*supported, "sdpa"])
        raise InputError(f"{ISA_VARIABLE}={wanted} cannot run on this CPU; choose from {choices}")
    return Backend(f"agentsched-{isa}", extension, isa)

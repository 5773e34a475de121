"""What one replica of an LLM server costs and can hold, and the TOML file that stores it."""

import dataclasses
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

from agentsched.core.errors import InputError, check_amount, check_count, unknown
from agentsched.formats.toml import read_toml
from agentsched.gpu.size import ModelSize

FORMAT = 1
DEFAULT = "rtxpro6000-llama-3.1-8b"

_PRESETS = Path(__file__).with_name("presets")
_Table = TypeVar("_Table", "StepTime", "FittedRange", "ModelSize", "GpuProfile")


@dataclass(frozen=True)
class StepTime:
    """The coefficients of the time that one engine step takes."""

    base_s: float = 0.0
    """Paid by every step: reading the weights and launching kernels."""
    per_seq_s: float = 0.0
    per_context_s: float = 0.0
    per_prefill_s: float = 0.0
    per_prefill_context_s: float = 0.0
    moe_s: float = 0.0
    """Reading every expert. A step with few tokens reaches few of them, and pays a part."""
    moe_tokens: float = 1.0
    overlap_tokens: float = 0.0
    """This many prefill tokens are free: they are computed while the step waits for memory."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            check_amount(f"step.{name}", value, zero=name != "moe_tokens")
        if not (self.step_s(1, 1) > 0 and self.step_s(0, 0, 1, 0.5) > 0):
            raise InputError("a step must take some time: set step.base_s above 0")

    def step_s(
        self, seqs: float, context: float, prefill_tokens: float = 0, prefill_context: float = 0
    ) -> float:
        """One step that decodes `seqs` sequences, which attend to `context` tokens in all.

        A sequence's context is its prompt and its output so far. `prefill_context` sums, over the chunks
        prefilled in the step, `tokens * (tokens before the chunk + tokens / 2)`.
        """
        seconds = self.base_s + self.per_seq_s * seqs + self.per_context_s * context
        if prefill_tokens > self.overlap_tokens:
            seconds += self.per_prefill_s * (prefill_tokens - self.overlap_tokens)
        seconds += self.per_prefill_context_s * prefill_context
        if self.moe_s:
            seconds -= self.moe_s * math.expm1(-(seqs + prefill_tokens) / self.moe_tokens)
        return seconds

    def faster(self, speed: float) -> "StepTime":
        """Every step takes 1 / `speed` of its time."""
        times_s = {name: value / speed for name, value in vars(self).items() if name.endswith("_s")}
        return dataclasses.replace(self, **times_s)


@dataclass(frozen=True)
class FittedRange:
    """The least and the most that a fit has seen. `context` is one sequence's prompt and output."""

    batch: tuple[int, int]
    input_tokens: tuple[int, int]
    context: tuple[int, int]

    def __post_init__(self) -> None:
        for name, pair in list(vars(self).items()):
            if not isinstance(pair, list | tuple) or len(pair) != 2:
                raise InputError(f"fitted.{name} must be [least, most], not {pair!r}")
            for value in pair:
                check_count(f"fitted.{name}", value, 0)
            if pair[0] > pair[1]:
                raise InputError(f"fitted.{name} must be [least, most], not {pair!r}")
            object.__setattr__(self, name, tuple(pair))


@dataclass(frozen=True)
class GpuProfile:
    """One replica, of `gpus` GPUs. Change a limit with `dataclasses.replace`."""

    name: str
    step: StepTime
    basis: Literal["fitted", "estimate"] = "estimate"
    source: str = ""
    engine: str = ""
    model: str = ""
    gpus: int = 1
    max_seqs: int = 256
    max_batch_tokens: int = 2048
    kv_tokens: int | None = None
    """None is a KV cache that never fills."""
    prefix_cache: bool = True
    first_token_extra_s: float = 0.0
    """Latency outside the engine's steps. Every token is this much later, so TPOT is unchanged."""
    host_cores: float = 1.0
    tokenize_s: float = 2.5e-6
    detokenize_s: float = 1e-6
    """CPU time for a token. Both defaults were measured on the `tokenizers` library."""
    fitted: FittedRange | None = None
    error: Mapping[str, float] = field(default_factory=dict, hash=False)
    """Relative errors on measurements that the fit did not see."""
    size: ModelSize | None = None
    """Only a prefill on the CPU needs it."""

    def __post_init__(self) -> None:
        for name in ("name", "basis", "source", "engine", "model"):
            if not isinstance(getattr(self, name), str):
                raise InputError(f"{name} must be text, not {getattr(self, name)!r}")
        if self.basis not in ("fitted", "estimate"):
            raise unknown("basis", self.basis, ("fitted", "estimate"))
        for name in ("gpus", "max_seqs", "max_batch_tokens", "kv_tokens"):
            check_count(name, getattr(self, name))
        for name in ("first_token_extra_s", "host_cores", "tokenize_s", "detokenize_s"):
            check_amount(name, getattr(self, name), zero=True)
        if not isinstance(self.prefix_cache, bool):
            raise InputError(f"prefix_cache must be true or false, not {self.prefix_cache!r}")
        if not isinstance(self.error, Mapping):
            raise InputError(f"error must be a table, not {self.error!r}")
        for name, value in self.error.items():
            if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
                raise InputError(f"error.{name} must be a finite number, not {value!r}")


def preset_names() -> list[str]:
    return sorted(path.stem for path in _PRESETS.glob("*.toml"))


def load_profile(name_or_path: str | os.PathLike[str] = DEFAULT) -> GpuProfile:
    """A preset by its name, or else a profile's file."""
    given = os.fspath(name_or_path)
    path = Path(given).expanduser() if given.startswith("~/") else Path(given)
    if given.lower() in preset_names():
        path = _PRESETS / f"{given.lower()}.toml"
    elif not (os.path.isfile(path) or os.sep in given or given.lower().endswith((".toml", ".gz"))):
        raise unknown("GPU preset", given, preset_names())
    table = read_toml(path, words=("basis",))
    try:
        return _parse(table, path.stem)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except OverflowError:
        raise InputError(f"{path}: a number is too large") from None


def dump_profile(profile: GpuProfile) -> str:
    """The text that `load_profile` reads."""
    import tomli_w

    table = {name: value for name, value in vars(profile).items() if value is not None}
    table["step"] = {name: float(value) for name, value in vars(profile.step).items()}
    if profile.fitted is not None:
        table["fitted"] = vars(profile.fitted)
    if profile.size is not None:
        table["size"] = vars(profile.size)
    if errors := table.pop("error"):
        table["error"] = {name: float(value) for name, value in errors.items()}
    return tomli_w.dumps({"format": FORMAT, **table})


def _parse(table: dict[str, Any], name: str) -> GpuProfile:
    version = table.pop("format", None)
    if version is None:
        raise InputError(f"not a GPU profile: it has no `format = {FORMAT}`")
    if type(version) is not int or version != FORMAT:
        raise InputError(f"format {version!r} is not supported: this version reads format {FORMAT}")
    if "step" in table:
        table["step"] = _build(StepTime, table["step"], "step.")
    if "fitted" in table:
        table["fitted"] = _build(FittedRange, table["fitted"], "fitted.")
    if "size" in table:
        table["size"] = _build(ModelSize, table["size"], "size.")
    return _build(GpuProfile, {"name": name, **table}, "")


def _build(kind: type[_Table], table: object, prefix: str) -> _Table:
    if not isinstance(table, dict):
        raise InputError(f"{prefix[:-1]} must be a table, not {table!r}")
    fields = {each.name: each for each in dataclasses.fields(kind)}
    for key in table:
        if key not in fields:
            raise unknown("key", prefix + key, (prefix + known for known in fields))
    for key, each in fields.items():
        if key not in table and each.default is each.default_factory is dataclasses.MISSING:
            raise InputError(f"{prefix}{key} is missing")
    return kind(**table)

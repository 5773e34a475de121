"""The `steps` of a scenario's class."""

from collections.abc import Mapping
from typing import Any

from agentsched.core.errors import InputError
from agentsched.formats.fields import LARGEST, Fields, is_number
from agentsched.scenario import sampling
from agentsched.scenario.demand import DEAREST_FURTHER, BatchCost
from agentsched.scenario.sampling import MAX_STEPS, Amount, Step

MAX_DEPTH = 16
_MAX_TOKENS = 100_000_000

_KEYS = {
    "tool": (
        "tool",
        "cpu_s",
        "wait_s",
        "threads",
        "gil",
        "bandwidth",
        "max_batch",
        "further_cost",
        "idempotent",
    ),
    "input_tokens": ("input_tokens", "output_tokens", "shared_tokens", "continues"),
    "pause_s": ("pause_s",),
    "repeat": ("repeat", "steps"),
    "parallel": ("parallel",),
    "one_of": ("one_of", "in_turn"),
}
_ZERO = sampling.Fixed(0.0)


def read_steps(entries: object, where: str, depth: int = 0) -> list[Step]:
    if depth > MAX_DEPTH:
        raise InputError(f"{where}: steps nest deeper than the limit of {MAX_DEPTH}")
    if isinstance(entries, Mapping):
        entries = [entries]
    if not isinstance(entries, list) or not entries:
        raise InputError(f"{where} must be a list with at least one step")
    return [_step(entry, f"{where}, step {number}", depth) for number, entry in enumerate(entries, 1)]


def _step(entry: Any, where: str, depth: int) -> Step:
    Fields(entry, where, {key for keys in _KEYS.values() for key in keys})
    kind = next((key for key in _KEYS if key in entry), None)
    if kind is None:
        raise InputError(f"{where} needs one of {', '.join(_KEYS)}")
    for key in entry:
        if key not in _KEYS[kind]:
            raise InputError(
                f"{where}: {key} does not belong in a step with {kind}; make it a step of its own"
            )
    step = Fields(entry, where, _KEYS[kind])
    match kind:
        case "tool":
            return _tool(step)
        case "input_tokens":
            return sampling.LlmStep(
                _amount(step, "input_tokens", whole=True, least=1, most=_MAX_TOKENS),
                _amount(step, "output_tokens", whole=True, least=1, most=_MAX_TOKENS),
                _amount(step, "shared_tokens", whole=True, most=_MAX_TOKENS)
                if "shared_tokens" in step
                else None,
                step.flag("continues"),
            )
        case "pause_s":
            return sampling.PauseStep(_amount(step, "pause_s"))
        case "repeat":
            turns = _amount(step, "repeat", whole=True, most=MAX_STEPS)
            return sampling.Repeat(turns, read_steps(step.raw("steps"), where, depth + 1))
    lists = [
        read_steps(branch, f"{where}, branch {number}", depth + 1)
        for number, branch in enumerate(step.items(kind), 1)
    ]
    return sampling.Parallel(lists) if kind == "parallel" else sampling.OneOf(lists, step.flag("in_turn"))


def _tool(step: Fields) -> Step:
    if "cpu_s" not in step and "wait_s" not in step:
        raise InputError(f"{step.where} needs cpu_s, wait_s or both")
    # Only an idempotent tool can have a batch form, or run as threads.
    implied = "max_batch" in step or ("gil" in step and step.number("gil", most=1) > 0)
    return sampling.ToolStep(
        step.text("tool"),
        _amount(step, "cpu_s") if "cpu_s" in step else _ZERO,
        _amount(step, "wait_s") if "wait_s" in step else _ZERO,
        step.whole("threads", most=65_536) if "threads" in step else 1,
        step.number("gil", most=1) if "gil" in step else 0.0,
        step.number("bandwidth", most=1) if "bandwidth" in step else 0.0,
        _batch(step) if "max_batch" in step or "further_cost" in step else None,
        step.flag("idempotent") if "idempotent" in step else implied,
    )


def _batch(step: Fields) -> BatchCost:
    return BatchCost(step.whole("max_batch", least=2), step.number("further_cost", most=DEAREST_FURTHER))


def _amount(step: Fields, key: str, *, whole: bool = False, least: int = 0, most: float = LARGEST) -> Amount:
    """A number, or `{mean, cv}`, `{min, max}` or `{values}`."""

    def read(fields: Fields, name: str) -> float:
        return fields.whole(name, least=least, most=most) if whole else fields.number(name, most=most)

    value, where = step.raw(key), f"{step.where}, {key}"
    if not isinstance(value, Mapping):
        return sampling.Fixed(read(step, key))
    Fields(value, where, ("mean", "cv", "min", "max", "values", "in_turn"))
    if "values" in value:
        table = Fields(value, where, ("values", "in_turn"))
        for number, item in enumerate(table.items("values"), 1):
            if not is_number(item) or not least <= item <= most:
                raise InputError(
                    f"{where}: value {number} must be from {least} to {most:g}, not {item!r:.40}"
                )
        return sampling.Recorded(value["values"], table.flag("in_turn"))
    if "min" in value or "max" in value:
        table = Fields(value, where, ("min", "max"))
        if read(table, "min") > read(table, "max"):
            raise InputError(f"{where}: min is above max")
        return sampling.Uniform(value["min"], value["max"], whole)
    table = Fields(value, where, ("mean", "cv"))
    mean, cv = (
        table.number("mean", least=least, most=most),
        table.number("cv", most=100) if "cv" in table else 0,
    )
    return sampling.Gamma(mean, cv) if mean > 1e-12 and cv > 1e-6 else sampling.Fixed(mean)

"""patterns.json: what speculation has learned. It is data alone, and reading it runs no code."""

import json
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from agentsched.config.options import Options
from agentsched.config.validation import KEEPS_NONE, LARGEST, CheckedTable, checked
from agentsched.core.declarations import Expected, Number, Whole
from agentsched.core.errors import InputError
from agentsched.features.speculation import patterns as limits
from agentsched.features.speculation.patterns import (
    Constant,
    Context,
    ContextStats,
    Derived,
    Follower,
    Form,
    Patterns,
    Shape,
    Slot,
    Source,
)
from agentsched.features.speculation.values import CONVERSIONS, DEEPEST, Place, is_small
from agentsched.formats import private
from agentsched.formats.json_values import read_object
from agentsched.formats.secrets import Secrets, in_environment

FORMAT = 1
NAME = "patterns.json"
_HEAVIEST = 1000


def write_patterns(
    folder: Path,
    patterns: Patterns,
    store_text: bool,
    parameters: Mapping[str, Collection[str]] | None = None,
) -> None:
    """Whatever holds a secret is left out, since "[hidden]" would be passed to a tool. It is learned again.

    Without `store_text` so is every value, the name of every field, and any keyword that is not among
    the tool's declared `parameters`.
    """
    known = in_environment()

    def may_store(form: Form) -> bool:
        args, kwargs = (half or Shape("tuple", ()) for half in form.shape.parts)
        if _has_secret([form.tool, _dump_shape(form.shape)], known):
            return False
        declared = set(kwargs.keys).issubset((parameters or {}).get(form.tool, ()))
        return store_text or (declared and not any(map(_has_keys, (*args.parts, *kwargs.parts))))

    contexts = [
        {
            "class": context.agent,
            "after": context.tools,
            "turn": context.turn,
            "weight": future.weight,
            "calls": [
                _dump_call(form, follower, store_text, known)
                for form, follower in future.followers.items()
                if may_store(form)
            ],
        }
        for context, future in patterns.futures.items()
        if not _has_secret(context, known)
    ]
    draft = folder / f".{NAME}.part"
    private.write_text(draft, json.dumps({"format": FORMAT, "contexts": contexts}, indent=1) + "\n")
    draft.replace(folder / NAME)


def _has_secret(value: object, known: Secrets) -> bool:
    text = json.dumps(value)
    return known.hide(text) != text


def _has_keys(shape: Shape | None) -> bool:
    return shape is not None and (bool(shape.keys) or any(map(_has_keys, shape.parts)))


def _dump_call(form: Form, follower: Follower, store_text: bool, known: Secrets) -> dict[str, Any]:
    args, kwargs = map(_dump_shape, form.shape.parts)
    return {
        "tool": form.tool,
        "nth": form.nth,
        "turns": follower.turns,
        "weight": follower.weight,
        "args": args["tuple"],
        "kwargs": kwargs["dict"],
        "slots": [_dump_slot(slot, store_text, known) for slot in follower.slots],
    }


def _dump_shape(shape: Shape | None) -> Any:
    if shape is None:
        return None
    parts = [_dump_shape(part) for part in shape.parts]
    return {shape.kind: list(zip(shape.keys, parts, strict=True)) if shape.kind == "dict" else parts}


def _dump_slot(slot: Slot, store_text: bool, known: Secrets) -> dict[str, Any]:
    def is_text(source: Source) -> bool:
        if isinstance(source, Constant):
            return source.kind not in ("NoneType", "bool")
        return any(isinstance(step, str) for step in source.place.path)

    kept = [
        (source, share * slot.weight)
        for source, share in slot.likely()
        if (store_text or not is_text(source)) and not _has_secret(source, known)
    ]
    # A slot that has lost its sources starts afresh, or its past would count against the same ones.
    weight = slot.weight if kept or not slot.likely() else 0.0
    return {"weight": weight, "sources": [{**_dump_source(source), "weight": each} for source, each in kept]}


def _dump_source(source: Source) -> dict[str, Any]:
    if isinstance(source, Constant):
        return {"constant": source.value}
    call = {} if source.tool is None else {"tool": source.tool, "back": source.back}
    conversion = {} if source.place.conversion is None else {"convert": source.place.conversion}
    return {"from": source.origin, **call, "path": source.place.path, **conversion}


def first_patterns(options: Options) -> Patterns | None:
    """What speculation starts from, or None if it is off."""
    if not options.speculates:
        return None
    return Patterns() if options.speculate_from is None else read_patterns(options.speculate_from)


def read_patterns(source: str | os.PathLike[str]) -> Patterns:
    """From the file, or from a result folder. Of several policies, it takes the one that ran last."""
    path = Path(source)
    if os.path.isdir(path):
        found = [*path.glob(NAME), *path.glob(f"*/{NAME}")]
        if not found:
            raise InputError(f"{path} holds no {NAME}: only a run with --speculate writes one")
        path = max(found, key=lambda file: (file.stat().st_mtime_ns, file))
    document = read_object(path, "a file of patterns")
    if not {"format", "contexts"} & document.keys():
        raise InputError(f"{path} is not a file of patterns: it has no format and no contexts")
    if (version := document.get("format")) != FORMAT:
        raise InputError(f"{path} has format {version!r:.40}, and this version of agentsched reads {FORMAT}")
    if "contexts" not in document:
        raise InputError(f"{path} is not a file of patterns: it has no contexts")
    contexts = enumerate(checked(_PatternsTable, document, str(path)).contexts)
    return Patterns(dict(_context(table, f"{path}, contexts[{index}]") for index, table in contexts))


def _short(*types: type) -> AfterValidator:
    def check(value: object) -> object:
        if type(value) not in types or not is_small(value):
            raise Expected(f"a short value of type {' or '.join(each.__name__ for each in types)}")
        return value

    return AfterValidator(check)


_Weight = Annotated[float, Number(most=_HEAVIEST)]
_Count = Annotated[int, Whole(0, LARGEST)]


class _SourceTable(CheckedTable):
    weight: _Weight
    constant: Annotated[object, KEEPS_NONE, _short(str, int, float, bool, type(None))] = None
    origin: Literal["input", "arguments", "result"] = Field("input", alias="from")
    tool: str | None = None
    back: _Count | None = None
    path: list[Annotated[Any, _short(str, int)]] = Field([], max_length=DEEPEST)
    convert: str | None = None


class _SlotTable(CheckedTable):
    weight: _Weight
    sources: list[_SourceTable] = Field(max_length=2 * limits.MOST_SOURCES)


class _CallTable(CheckedTable):
    tool: str
    nth: _Count
    turns: _Count
    weight: _Weight
    args: object
    kwargs: object
    slots: list[_SlotTable] = Field(max_length=limits.MOST_SLOTS)


class _ContextTable(CheckedTable):
    name: str = Field(alias="class")
    after: list[Annotated[str, _short(str)]] = Field(max_length=8)
    turn: _Count
    weight: _Weight
    calls: list[_CallTable] = Field(max_length=limits.MOST_FOLLOWERS)


class _PatternsTable(CheckedTable):
    format: object
    contexts: list[object] = Field(max_length=limits.MOST_CONTEXTS)


def _context(entry: object, where: str) -> tuple[Context, ContextStats]:
    table = checked(_ContextTable, entry, where)
    followers = dict(_call(call, f"{where}, calls[{index}]") for index, call in enumerate(table.calls))
    return Context(table.name, tuple(table.after), table.turn), ContextStats(table.weight, followers)


def _call(table: _CallTable, where: str) -> tuple[Form, Follower]:
    try:
        shape = Shape("tuple", (_shape({"tuple": table.args}, 0), _shape({"dict": table.kwargs}, 0)))
    except (ValueError, TypeError, AttributeError):
        raise InputError(f"{where}: args and kwargs do not describe a call's arguments") from None
    slots = [_slot(slot, f"{where}, slots[{index}]") for index, slot in enumerate(table.slots)]
    if len(slots) != shape.slots:
        raise InputError(f"{where}: args and kwargs have {shape.slots} slots, and slots has {len(slots)}")
    return Form(table.tool, table.nth, shape), Follower(slots, table.weight, table.turns)


def _shape(value: Any, depth: int) -> Shape | None:
    if value is None:
        return None
    ((kind, parts),) = value.items()
    if kind not in ("tuple", "list", "dict") or not isinstance(parts, list) or depth > DEEPEST:
        raise ValueError
    keys = tuple(key for key, _ in parts) if kind == "dict" else ()
    if any(type(key) is not str for key in keys):
        raise ValueError
    return Shape(kind, tuple(_shape(part[1] if keys else part, depth + 1) for part in parts), keys)


def _slot(table: _SlotTable, where: str) -> Slot:
    if table.sources and not table.weight:
        raise InputError(f"{where}: weight must be above 0, since the slot has sources")
    return Slot(table.weight, {_source(each, where): each.weight for each in table.sources})


def _source(table: _SourceTable, where: str) -> Source:
    if "constant" in table.model_fields_set:
        return Constant(type(table.constant).__name__, table.constant)
    if not {"origin", "path"} <= table.model_fields_set:
        raise InputError(f"{where}: a source needs constant, or from and path")
    if table.convert not in (None, *CONVERSIONS):
        raise InputError(f"{where}: convert must be one of {', '.join(CONVERSIONS)}")
    place = Place(tuple(table.path), table.convert)
    if table.origin == "input":
        return Derived("input", None, 0, place)
    if table.tool is None or table.back is None:
        raise InputError(f"{where}: a source from {table.origin} needs tool and back")
    return Derived(table.origin, table.tool, table.back, place)

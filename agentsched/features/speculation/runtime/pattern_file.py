"""patterns.json: what speculation has learned. It is data alone, and reading it runs no code."""

import json
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from agentsched.core.errors import InputError
from agentsched.features.speculation import patterns as limits
from agentsched.features.speculation.patterns import (
    Constant,
    Context,
    Derived,
    Follower,
    Form,
    Future,
    Patterns,
    Shape,
    Slot,
    Source,
)
from agentsched.features.speculation.values import CONVERSIONS, DEEPEST, Place, is_small
from agentsched.formats import private
from agentsched.formats.fields import Fields
from agentsched.formats.json_values import read_object
from agentsched.formats.secrets import Secrets, in_environment

FORMAT = 1
NAME = "patterns.json"
_HEAVIEST = 1000
_SOURCE_KEYS = ("weight", "constant", "from", "tool", "back", "path", "convert")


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
    top = Fields(document, str(path), ("format", "contexts"))
    contexts = _tables(top, "contexts", ("class", "after", "turn", "weight", "calls"), limits.MOST_CONTEXTS)
    return Patterns(dict(map(_context, contexts)))


def _list(table: Fields, key: str, most: int, *types: type) -> list[Any]:
    value = table.raw(key)
    if not isinstance(value, list) or len(value) > most:
        raise table.error(key, f"a list of at most {most} entries")
    if types and any(type(item) not in types or not is_small(item) for item in value):
        raise table.error(
            key, f"a list of short values of type {' or '.join(each.__name__ for each in types)}"
        )
    return value


def _tables(table: Fields, key: str, known: tuple[str, ...], most: int) -> list[Fields]:
    items = enumerate(_list(table, key, most))
    return [Fields(item, f"{table.where}, {key}[{index}]", known) for index, item in items]


def _name(table: Fields, key: str) -> str:
    if type(name := table.raw(key)) is not str:
        raise table.error(key, "a name in quotes")
    return name


def _context(table: Fields) -> tuple[Context, Future]:
    context = Context(
        _name(table, "class"), tuple(_list(table, "after", 8, str)), table.whole("turn", least=0)
    )
    known = ("tool", "nth", "turns", "weight", "args", "kwargs", "slots")
    followers = dict(map(_call, _tables(table, "calls", known, limits.MOST_FOLLOWERS)))
    return context, Future(table.number("weight", most=_HEAVIEST), followers)


def _call(table: Fields) -> tuple[Form, Follower]:
    halves = ({"tuple": table.raw("args")}, {"dict": table.raw("kwargs")})
    try:
        shape = Shape("tuple", tuple(_shape(half, 0) for half in halves))
    except (ValueError, TypeError, AttributeError):
        raise InputError(f"{table.where}: args and kwargs do not describe a call's arguments") from None
    slots = [_slot(slot) for slot in _tables(table, "slots", ("weight", "sources"), limits.MOST_SLOTS)]
    if len(slots) != shape.slots:
        raise InputError(
            f"{table.where}: args and kwargs have {shape.slots} slots, and slots has {len(slots)}"
        )
    follower = Follower(slots, table.number("weight", most=_HEAVIEST), table.whole("turns", least=0))
    return Form(_name(table, "tool"), table.whole("nth", least=0), shape), follower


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


def _slot(table: Fields) -> Slot:
    sources = _tables(table, "sources", _SOURCE_KEYS, 2 * limits.MOST_SOURCES)
    weight = table.number("weight", above=0 if sources else None, most=_HEAVIEST)
    return Slot(weight, {_source(each): each.number("weight", most=_HEAVIEST) for each in sources})


def _source(table: Fields) -> Source:
    if "constant" in table:
        if not is_small(value := table.raw("constant")):
            raise table.error("constant", "a short text, a number, true, false or null")
        return Constant(type(value).__name__, value)
    conversion = _name(table, "convert") if "convert" in table else None
    if conversion not in (None, *CONVERSIONS):
        raise table.error("convert", f"one of {', '.join(CONVERSIONS)}")
    place = Place(tuple(_list(table, "path", DEEPEST, str, int)), conversion)
    if (origin := table.raw("from")) == "input":
        return Derived("input", None, 0, place)
    if origin not in ("arguments", "result"):
        raise table.error("from", "input, arguments or result")
    return Derived(origin, _name(table, "tool"), table.whole("back", least=0), place)

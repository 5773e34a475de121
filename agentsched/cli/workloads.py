"""From a name or a mix on the command line to the requests of a run."""

import argparse
import inspect
import math
import types
import typing
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib.metadata import entry_points
from itertools import cycle
from typing import Annotated, Any, Literal

from agentsched.api.discovery import discover
from agentsched.authoring import Workload
from agentsched.core import arrivals
from agentsched.core.errors import InputError, unknown
from agentsched.formats.text import read_lines
from agentsched.runtime.plan import Order, Plan

GROUP = "agentsched.workloads"


@dataclass(frozen=True)
class Part:
    """One workload of a mix, before it is loaded."""

    name: str
    share: float
    load: Callable[..., Workload]


@dataclass(frozen=True)
class Mix:
    plan: Plan
    notes: Sequence[str]
    hints: Sequence[str]
    settings: dict[str, Any]


def names() -> list[str]:
    return sorted({entry.name for entry in entry_points(group=GROUP)})


def parse(spec: str) -> list[Part]:
    """`name`, or `a:0.75,b:0.25`. Shares are weights, and one that is left out is 1."""
    parts: list[Part] = []
    for item in spec.split(","):
        name, colon, weight = (piece.strip() for piece in item.partition(":"))
        load = _find(name)
        try:
            share = float(weight) if colon else 1.0
        except ValueError:
            share = math.nan
        if not (math.isfinite(share) and share > 0):
            raise InputError(f"the share of {name} must be a number above 0, not {weight!r}")
        if any(part.name == name for part in parts):
            raise InputError(f"the mix names {name} twice")
        parts.append(Part(name, share, load))
    return parts


def _find(name: str) -> Callable[..., Workload]:
    for entry in entry_points(group=GROUP, name=name):
        try:
            load: Callable[..., Workload] = entry.load()
        except ImportError as error:
            raise InputError(f"the workload {name} cannot be imported: {error}") from None
        return load
    raise unknown("workload", name, names())


def add_options(parser: argparse.ArgumentParser, parts: Sequence[Part]) -> None:
    """A flag for each keyword of each workload's `load`. Workloads with the same keyword share its flag."""
    added = set()
    for part in parts:
        group = parser.add_argument_group(f"options of {part.name}")
        for name, default, hint in _keywords(part.load):
            if name in added:
                continue
            added.add(name)
            hint, text = typing.get_args(hint)[:2] if typing.get_origin(hint) is Annotated else (hint, "")
            if default is not None and hint is not bool:
                text = f"{text} (default {default})"
            try:
                group.add_argument(
                    "--" + name.replace("_", "-"),
                    dest=f"workload.{name}",
                    default=argparse.SUPPRESS,
                    help=text.replace("%", "%%"),
                    **_flag_of(name, hint),
                )
            except argparse.ArgumentError:
                raise InputError(
                    f"the option {name} of {part.name} clashes with one of agentsched's"
                ) from None


def _keywords(load: Callable[..., Workload]) -> Iterator[tuple[str, Any, Any]]:
    hints = typing.get_type_hints(load, include_extras=True)
    for name, parameter in inspect.signature(load).parameters.items():
        if parameter.default is not parameter.empty:
            yield name, parameter.default, hints.get(name, str)


def _flag_of(name: str, hint: Any) -> dict[str, Any]:
    if typing.get_origin(hint) in (types.UnionType, typing.Union):
        hint = next(member for member in typing.get_args(hint) if member is not type(None))
    if hint is bool:
        return {"action": argparse.BooleanOptionalAction}
    if typing.get_origin(hint) is Literal:
        return {"choices": typing.get_args(hint)}
    return {"type": hint, "metavar": "N" if hint is int else name.upper()}


def prepare(
    parts: Sequence[Part], args: argparse.Namespace, load: arrivals.Load, default_requests: int
) -> Mix:
    """Load the workloads and lay out their requests. `--inputs` feeds the first of a mix."""
    lines = None if args.inputs is None else read_lines(args.inputs)
    workloads = [part.load(**_given(part, args)) for part in parts]
    inputs = [workload.inputs for workload in workloads]
    shares = [part.share for part in parts]
    requests = args.requests or default_requests
    if lines is not None:
        inputs[0] = lines
        requests = args.requests or round(len(lines) * sum(shares) / shares[0])

    classes = arrivals.mix(shares, requests, load.seed)
    notes = [note for workload in workloads for note in workload.notes]
    for index, part in enumerate(parts):
        if not inputs[index]:
            raise InputError(f"{part.name} has no inputs of its own: pass --inputs FILE")
        if classes.count(index) > len(inputs[index]):
            notes.append(f"{part.name} has {len(inputs[index])} inputs, so they repeat.")
    supplies = [cycle(supply) for supply in inputs]
    orders = [Order(workloads[i].agent, next(supplies[i]), parts[i].name, workloads[i].kind) for i in classes]

    tools = [tool for workload in workloads for tool in (*workload.tools, *discover(workload.agent).tools)]
    return Mix(
        Plan(orders, load, tools, uses_llm=True),
        notes,
        [hint for workload in workloads for hint in workload.hints],
        {
            part.name: {"share": part.share / sum(shares), "kind": workload.kind, **workload.settings}
            for part, workload in zip(parts, workloads, strict=True)
        },
    )


def _given(part: Part, args: argparse.Namespace) -> dict[str, Any]:
    flags = vars(args)
    return {
        name: flags[f"workload.{name}"] for name, _, _ in _keywords(part.load) if f"workload.{name}" in flags
    }

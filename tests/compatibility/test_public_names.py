"""What users can name today, they can name tomorrow.

public.txt holds one fact a line. Run this file as a script to record what has been added.
"""

import argparse
import dataclasses
import importlib
import inspect
import pkgutil
import typing
from pathlib import Path
from unittest import mock

import pytest

from agentsched import policies
from agentsched.cli import flags, main, workloads
from agentsched.experiments import benchmarks
from agentsched.gpu import profile
from agentsched.scenario.definition import System
from agentsched.sim import sources

FROZEN = Path(__file__).with_name("public.txt")
MODULES = ("", ".attention", ".authoring", ".prometheus", ".transport")
REQUIRED = " is required"


def argument_facts(name, function):
    yield f"{name}()"
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        if each.kind is each.VAR_KEYWORD and typing.get_origin(each.annotation) is typing.Unpack:
            yield from (f"{name}({key})" for key in typing.get_args(each.annotation)[0].__annotations__)
        elif each.kind in (each.VAR_KEYWORD, each.VAR_POSITIONAL):
            yield f"{name}({'**' if each.kind is each.VAR_KEYWORD else '*'})"
        elif each.name != "self":
            named = each.kind is not each.POSITIONAL_ONLY
            argument = f"{name}({each.name if named else place})"
            yield argument
            if named and each.kind is not each.KEYWORD_ONLY:
                yield f"{argument} is at {place}"
            if each.default is each.empty:
                yield argument + REQUIRED


def value_facts(name, value):
    yield name
    if inspect.isclass(value):
        ours = [base for base in value.__mro__ if base.__module__.startswith("agentsched")]
        if issubclass(value, BaseException):
            yield from (f"{name} is a {base.__name__}" for base in value.__mro__[1:-3])
        elif not getattr(value, "_is_protocol", False):
            yield from argument_facts(name, value)
        members = {key for base in ours for key in (*vars(base), *inspect.get_annotations(base))}
        for member in members:
            if not member.startswith("_") or member in ("__aenter__", "__enter__", "__call__"):
                yield from value_facts(f"{name}.{member}", getattr(value, member, None))
    elif inspect.isfunction(value):
        yield from argument_facts(name, value)
        if inspect.iscoroutinefunction(value):
            yield f"{name} is async"


class Parsed(Exception):
    pass


def flag_facts(*words):
    def stop(parser, argv):
        raise Parsed(parser)

    with mock.patch.object(flags.Parser, "parse_args", stop), pytest.raises(Parsed) as caught:
        main.main(words)
    command = " ".join(["agentsched", *words])
    yield command
    for action in caught.value.args[0]._actions:
        if words[1:] and not action.dest.startswith("workload."):
            continue
        for flag in action.option_strings or [action.dest.upper()]:
            yield f"{command} {flag}" + " VALUE" * (bool(action.option_strings) and action.nargs != 0)
            yield from (f"{command} {flag} {choice}" for choice in action.choices or ())
            if action.required and not isinstance(action, argparse.BooleanOptionalAction):
                yield f"{command} {flag}{REQUIRED}"


def facts():
    for module in (importlib.import_module(f"agentsched{name}") for name in MODULES):
        own = [key for key, item in vars(module).items() if inspect.getmodule(item) is module]
        for name in getattr(module, "__all__", [key for key in own if key[0] != "_"]):
            yield from value_facts(f"{module.__name__}.{name}", getattr(module, name))
    settings = [*inspect.signature(sources.adjust).parameters][1:-1]
    settings += [field.name for field in dataclasses.fields(System)]
    yield from (f"agentsched.simulate({name})" for name in settings)
    for command in main.COMMANDS.keys() - {"bench"}:
        yield from flag_facts(command)
    for workload in workloads.names():
        yield from flag_facts("run", workload)
    files = (file.name for file in pkgutil.iter_modules(benchmarks.__path__))
    yield from (f"agentsched bench {name.replace('_', '-')}" for name in files if name[0] != "_")
    yield from (f"policy {name}" for name in policies.known())
    yield from (f"scenario preset {name}" for name in sources.preset_names())
    yield from (f"GPU preset {name}" for name in profile.preset_names())


def breaks(frozen, now):
    """What is gone, and what an old call or command now has to be given."""
    gone = [f"gone: {fact}" for fact in frozen - now if not fact.endswith(REQUIRED)]
    demands = [fact.removesuffix(REQUIRED) for fact in now - frozen if fact.endswith(REQUIRED)]
    owners = {
        demand: f"{demand.partition('(')[0]}()" if "(" in demand else demand.rpartition(" ")[0]
        for demand in demands
    }
    return sorted([*gone, *(f"newly required: {demand}" for demand in demands if owners[demand] in frozen)])


def test_nothing_public_is_removed_or_newly_required():
    assert breaks(set(FROZEN.read_text().splitlines()), set(facts())) == []


@pytest.mark.parametrize(
    ("changed", "is_break"),
    [
        (lambda a, b=1, c=2: None, False),
        (lambda a=0, b=1: None, False),
        (lambda a: None, True),
        (lambda a, c=2, b=1: None, True),
        (lambda a, *, b=1: None, True),
        (lambda a, b: None, True),
        (lambda a, b=1, *, c: None, True),
    ],
)
def test_the_check_tells_an_addition_from_a_break(changed, is_break):
    frozen = set(value_facts("f", lambda a, b=1: None))
    assert bool(breaks(frozen, set(value_facts("f", changed)))) == is_break


if __name__ == "__main__":
    now = set(facts())
    if broken := breaks(set(FROZEN.read_text().splitlines()), now):
        raise SystemExit("\n".join(broken))
    FROZEN.write_text("\n".join(sorted(now)) + "\n")

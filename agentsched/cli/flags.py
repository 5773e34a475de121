"""The argument parser of every command, and the flags that follow from the declared options."""

import argparse
import math
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from agentsched import policies
from agentsched.config.option_group import Declaration, OptionGroup, declarations
from agentsched.config.policy_options import PolicyOptions
from agentsched.core.declarations import Expected, Number, Whole, shown
from agentsched.core.errors import InputError
from agentsched.core.policy import Policy


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str | None) -> None:
        # With abbreviations, a flag added later could break a command line that works today.
        super().__init__(prog=f"agentsched {command}", description=description, allow_abbrev=False)
        self._sections: dict[str, argparse._ArgumentGroup] = {}

    def section(self, heading: str, remark: str | None = None) -> argparse._ArgumentGroup:
        if heading not in self._sections:
            self._sections[heading] = self.add_argument_group(heading, remark)
        return self._sections[heading]

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def typed(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """A `type` for argparse, which says what was expected."""

    def read(text: str) -> Any:
        try:
            return parse(text)
        except Expected as expected:
            raise argparse.ArgumentTypeError(f"must be {expected}, not {shown(text)}") from None

    return read


def whole(minimum: int = 1, maximum: float = math.inf) -> Callable[[str], int]:
    return typed(Whole(minimum, maximum).parse)


def amount(*, zero: bool = False) -> Callable[[str], float]:
    return typed(Number(above=None if zero else 0).parse)


def add_options(parser: Parser, *models: type[OptionGroup]) -> None:
    """A flag for each option. One that is left out is None in the parsed arguments."""
    for each in (each for model in models for each in declarations(model)):
        text = each.help + (f" (default: {each.default_text})" if each.default_text else "")
        parser.section(each.heading, each.remark or None).add_argument(
            each.flag, dest=each.name, help=text.replace("%", "%%"), **_reading(each)
        )


def _reading(each: Declaration) -> dict[str, Any]:
    if each.is_switch:
        return {"action": argparse.BooleanOptionalAction}
    if each.choices:
        return {"choices": each.choices}
    if each.bounds is None:
        return {"type": typed(each.option.parse or str), "metavar": each.option.metavar}
    unit = "N" if isinstance(each.bounds, Whole) else "SECONDS" if each.name.endswith("_s") else "X"
    return {"type": typed(each.bounds.parse), "metavar": each.option.metavar or unit}


def keywords(args: argparse.Namespace, model: type[OptionGroup]) -> dict[str, Any]:
    """The options of `model` that were given, as the Python API takes them."""
    given = {name: value for name in model.model_fields if (value := vars(args).get(name)) is not None}
    if "dvfs" in given:
        from agentsched.cli.governor_file import governor

        given["dvfs"] = governor(given["dvfs"])
    return given


def add_policy(parser: Parser) -> None:
    parser.add_argument("--policy", metavar="A,B", help=f"policies to compare: {', '.join(policies.known())}")


def add_output(parser: argparse.ArgumentParser, out_help: str) -> None:
    group = parser.add_argument_group("output")
    group.add_argument("--out", metavar="DIR", help=out_help)
    group.add_argument("--json", action="store_true", help="print summary.json alone on standard output")


def chosen_policies(
    args: argparse.Namespace, default: str, caps: Mapping[str, Any] | None = None
) -> list[Policy]:
    """Flags win over `caps`."""
    given = PolicyOptions.of(keywords(args, PolicyOptions)).given()
    names = [name.strip().lower() for name in (default if args.policy is None else args.policy).split(",")]
    for name in names:
        if names.count(name) > 1:
            raise InputError(f"--policy names {name!r} twice")
    return [policies.resolve(name, **{**(caps or {}), **given}) for name in names]

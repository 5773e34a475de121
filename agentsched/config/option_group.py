"""The base of the option models, and what follows from their declarations."""

import functools
import inspect
import logging
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple, Self, TypeVar, get_args, get_origin

from pydantic import StrictBool

from agentsched import policies
from agentsched.config.validation import CheckedTable, checked
from agentsched.core.declarations import AppliesWhen, Number, Option
from agentsched.core.errors import InputError

T = TypeVar("T")


class OptionGroup(CheckedTable):
    """The first line of a subclass's docstring is the heading of its options, in --help and in the manual."""

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> Self:
        for name in keywords:
            if name not in cls.model_fields and (owners := policies.taking(name)):
                example = f"{policies.known()[owners[0]].__name__}({name}=...)"
                raise InputError(f"{name} is an option of the policy: pass one such as policy={example}")
        return checked(cls, keywords, noun="option")


class Declaration(NamedTuple):
    """One option. `group` is the class that declares it."""

    name: str
    group: type[OptionGroup]
    hint: Any
    default: Any
    option: Option
    bounds: Number | None

    @property
    def flag(self) -> str:
        return flag_of(self.name)

    @property
    def help(self) -> str:
        owners = ", ".join(policies.taking(self.name))
        return f"{owners}: {self.option.help}" if owners else self.option.help

    @property
    def remark(self) -> str:
        """What its group's docstring says after the heading."""
        return inspect.cleandoc(str(self.group.__doc__)).partition("\n\n")[2]

    @property
    def heading(self) -> str:
        return str(self.group.__doc__).splitlines()[0].rstrip(".")

    @property
    def choices(self) -> tuple[str, ...]:
        return get_args(self.hint) if get_origin(self.hint) is Literal else ()

    @property
    def is_switch(self) -> bool:
        return any(hint in (bool, StrictBool) for hint in (self.hint, *get_args(self.hint)))

    @property
    def default_text(self) -> str | None:
        if self.option.unset or self.default in (None, ()):
            return self.option.unset
        if self.is_switch:
            return "on" if self.default else "off"
        return f"{self.default:g}" if isinstance(self.default, float) else str(self.default)


def flag_of(name: str) -> str:
    return "--" + name.removesuffix("_s").replace("_", "-")


@functools.cache
def declarations(model: Any) -> list[Declaration]:
    """The options of a model, group by group in the order of its bases."""
    return [
        Declaration(name, group, field.annotation, field.default, option, _mark(field.metadata, Number))
        for group in (*model.__mro__[1:], model)
        if issubclass(group, OptionGroup)
        for name in inspect.get_annotations(group)
        if (field := group.model_fields.get(name)) and (option := _mark(field.metadata, Option))
    ]


def unmet_needs(model: type[CheckedTable], given: Mapping[str, Any], run: object) -> dict[str, str]:
    """What each `given` option needs that `run` lacks. One that is left switched off needs nothing."""
    unmet = {}
    for name, field in model.model_fields.items():
        if name in given and (given[name] or given[name] != field.default):
            conditions = (mark for mark in field.metadata if isinstance(mark, AppliesWhen))
            if needs := next((each.needs for each in conditions if not each.test(run)), None):
                unmet[name] = needs
    return unmet


def no_effect(name: str, needs: str) -> str:
    flag = flag_of(name)
    return f"{flag if flag[2:] == name else f'{name} ({flag})'} has no effect without {needs}"


def no_effect_notes(unmet: Mapping[str, str]) -> list[str]:
    return [f"{no_effect(name, needs)}." for name, needs in unmet.items()]


def warn(notes: Iterable[str]) -> None:
    """Log the notes as warnings, since a caller of the Python API may never read the summary."""
    for note in notes:
        logging.getLogger("agentsched").warning("agentsched: %s", note)


def _mark(marks: Iterable[object], kind: type[T]) -> T | None:
    return next((mark for mark in marks if isinstance(mark, kind)), None)

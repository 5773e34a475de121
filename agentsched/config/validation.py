"""Checks a table against a pydantic model, and turns the first failure into an `InputError`."""

import dataclasses
import functools
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, TypeAdapter, ValidationError, model_validator
from pydantic_core import ErrorDetails

from agentsched.core.declarations import Expected, annotations_of, shown
from agentsched.core.errors import InputError, unknown

T = TypeVar("T")

KEEPS_NONE = object()
"""Marks a field for which None is a value. Elsewhere None means that the key was left out."""
LARGEST = 1e12
"""No count or time comes near this, and sums of such values stay exact enough to order events."""

_UNKNOWN_KEY = ("extra_forbidden", "unexpected_keyword_argument", "invalid_key")
_EXPECTED = {
    "bool_type": "True or False",
    "string_type": "text",
    "int_type": "a whole number",
    "float_type": "a number",
    "list_type": "a list",
    "tuple_type": "a list",
    "too_short": "a list with at least one entry",
    "too_long": "a list of at most {max_length} entries",
    **dict.fromkeys(("dict_type", "model_type", "dataclass_type"), "a table"),
}


def _not_blank(value: object) -> object:
    if not isinstance(value, str) or not value.strip():
        raise Expected("a name in quotes")
    return value


NOT_BLANK = BeforeValidator(_not_blank)
OR_PATH = BeforeValidator(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value)
Name = Annotated[str, NOT_BLANK]


class CheckedTable(BaseModel):
    """Make one with `checked`. `model_copy` does not check again, so variants of one are cheap."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_none(cls, table: Any) -> Any:
        if not isinstance(table, Mapping):
            return table
        fields = cls.model_fields
        return {
            key: value
            for key, value in table.items()
            if value is not None or key not in fields or KEEPS_NONE in fields[key].metadata
        }

    def given(self, group: type[BaseModel] | None = None) -> dict[str, Any]:
        """The values that were not left out, or those of them that belong to `group`."""
        names = (group or type(self)).model_fields
        return {name: getattr(self, name) for name in names if name in self.model_fields_set}


def checked(model: type[T], table: object, where: str = "", noun: str = "key") -> T:
    """`where` begins each message. A validator finds it in `info.context`, to place a table within."""
    try:
        found: T = _adapter(model).validate_python(table, context=where)  # type: ignore[arg-type]
    except ValidationError as error:
        # A misspelt key explains a missing one, so it goes first.
        first = min(error.errors(), key=lambda each: each["type"] not in _UNKNOWN_KEY)
        raise InputError(_message(model, first, where, noun)) from None
    return found


def check_keys(table: object, where: str, known: Iterable[str]) -> Mapping[str, Any]:
    """For a table whose keys are the user's names, or decide which model it has."""
    if not isinstance(table, Mapping):
        raise InputError(f"{where} must be a table, not {shown(table)}")
    known = list(known)
    for key in table:
        if key not in known:
            raise InputError(f"{where}: {unknown('key', str(key), known)}")
    return table


def within(where: str | None, part: str) -> str:
    return f"{where}, {part}" if where else part


@functools.cache
def _adapter(model: Any) -> TypeAdapter[Any]:
    return TypeAdapter(model)


def _message(model: Any, error: ErrorDetails, where: str, noun: str) -> str:
    kind, place, details = error["type"], error["loc"], error.get("ctx", {})
    key, value, cause = _dotted(place), error["input"], details.get("error")
    if kind == "missing":
        return f"{where} needs {key}" if where else f"{key} is missing"
    if kind in _UNKNOWN_KEY:
        problem = str(unknown(noun, key, (_dotted((*place[:-1], name)) for name in _keys(model, place[:-1]))))
    elif kind == "literal_error":
        word = value if isinstance(value, str) and shown(value) == repr(value) else shown(value)
        problem = str(unknown(key, word, re.findall("'(.*?)'", details["expected"])))
    elif isinstance(cause, InputError):
        problem = str(cause)
    else:
        expected = cause or _EXPECTED.get(kind, "of another type").format(**details)
        if kind == "bool_type" and noun == "key":
            expected = "true or false"
        problem = f"{key or where} must be {expected}, not {shown(value)}"
    is_placed = not where or problem.startswith(
        (f"{where},", f"{where}:", f"{where} must be", f"{where} needs")
    )
    return problem if is_placed else f"{where}: {problem}"


def _dotted(place: Sequence[str | int]) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in place).removeprefix(".")


def _keys(model: Any, place: Sequence[str | int]) -> Iterable[str]:
    """Those of the table at `place` within `model`, which may be a dataclass."""
    if dataclasses.is_dataclass(model):
        hints = annotations_of(model)  # type: ignore[arg-type]
    elif hasattr(model, "model_fields"):
        hints = {field.alias or name: field.annotation for name, field in model.model_fields.items()}
    else:
        return _keys(
            get_args(model)[0], [part for part in place if isinstance(part, str)]
        )  # list[X], X | None
    return _keys(hints[str(place[0])], place[1:]) if place else hints

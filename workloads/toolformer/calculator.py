"""Arithmetic on text that a model wrote. It is parsed, never executed, and its cost is bounded."""

import ast
import operator
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import agentsched as ags

MAX_CHARS = 500
MAX_DEPTH = 50
MAX_EXPONENT = 1000
MAX_MAGNITUDE = 10**100
_MAX_EXACT_BITS = 4096

_Number = Fraction | float

_SPELLINGS = str.maketrans(
    {"^": "**", "\N{MULTIPLICATION SIGN}": "*", "\N{DIVISION SIGN}": "/", "\N{MINUS SIGN}": "-"}
)
_GROUPED = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:,\d{3})+(?!\d|,\d)")
_RUN = re.compile(r"(?:\d[,:](?=\d)|\d[eE](?=[-+]?\d)|\.(?=\d)|[-+*/%()\d \t])+")


def calculate(expression: str) -> int | float:
    """The value of an expression. Decimals are exact, so 0.1 + 0.2 is 0.3."""
    value = _evaluate(_parse(expression), depth=1)
    return int(value) if isinstance(value, Fraction) and value.denominator == 1 else float(value)


def find_expressions(text: str) -> list[str]:
    """The distinct stretches of a text that are whole calculations, such as `2 + 3` in "What is 2 + 3?"."""
    text = text.translate(_SPELLINGS)
    found = []
    for run in _RUN.finditer(text):
        expression = run[0].strip()
        start = run.start() + run[0].index(expression)
        before, after = text[:start][-1:], text[start + len(expression) :][:1]
        # Part of `sqrt(16) + 2`, `x + 2 * 3` or `2 + 3!` has another value than the whole.
        if before.isalnum() or after.isalnum() or after == "!" or expression.startswith(("+ ", "- ")):
            continue
        try:
            if isinstance(_parse(expression), ast.BinOp):
                found.append(expression)
        except ags.InputError:
            continue
    return list(dict.fromkeys(found))


def _parse(expression: str) -> ast.expr:
    if len(expression) > MAX_CHARS:
        raise ags.InputError(f"the expression is longer than {MAX_CHARS} characters")
    source = _GROUPED.sub(lambda number: number[0].replace(",", ""), expression.translate(_SPELLINGS))
    try:
        return ast.parse(source.strip(), mode="eval").body
    except (SyntaxError, ValueError, MemoryError, RecursionError):
        raise ags.InputError(f"{expression!r} is not an arithmetic expression") from None


def _power(base: _Number, exponent: _Number) -> _Number:
    if not -MAX_EXPONENT <= exponent <= MAX_EXPONENT:
        raise ags.InputError(f"an exponent is beyond {MAX_EXPONENT}")
    if base < 0 and exponent % 1:
        raise ags.InputError("a fractional power of a negative number is not real")
    if isinstance(base, Fraction) and _bits(base) * abs(float(exponent)) > _MAX_EXACT_BITS:
        base = float(base)
    value: _Number = base**exponent
    return value


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: lambda left, right: Fraction(left // right),
    ast.Mod: operator.mod,
    ast.Pow: _power,
}


def _evaluate(node: ast.expr, depth: int) -> _Number:
    if depth > MAX_DEPTH:
        raise ags.InputError(f"the expression is more than {MAX_DEPTH} operations deep")
    match node:
        case ast.Constant(int() | float() as number) if not isinstance(number, bool):
            return Fraction(repr(_bounded(number)))
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            operation, operands = _OPERATORS[type(op)], [operand]
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            operation, operands = _OPERATORS[type(op)], [left, right]
        case _:
            raise ags.InputError("only numbers, brackets and + - * / // % ** are allowed")
    try:
        return _bounded(operation(*(_evaluate(operand, depth + 1) for operand in operands)))
    except ZeroDivisionError:
        raise ags.InputError("division by zero") from None
    except OverflowError:
        raise _too_large() from None


def _bounded(value: _Number) -> _Number:
    if not -MAX_MAGNITUDE <= value <= MAX_MAGNITUDE:
        raise _too_large()
    return float(value) if isinstance(value, Fraction) and _bits(value) > _MAX_EXACT_BITS else value


def _bits(value: Fraction) -> int:
    return max(value.numerator.bit_length(), value.denominator.bit_length())


def _too_large() -> ags.InputError:
    return ags.InputError(f"a value is beyond {MAX_MAGNITUDE:.0e}")

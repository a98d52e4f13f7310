"""Works out a symbolic size, such as `2*s27**2`, from its syntax tree. The text is never run."""

import ast
import math
import operator
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

_LONGEST = 1000
_LARGEST = 1 << 63


def _power(base: Fraction, exponent: Fraction) -> Fraction:
    if exponent.denominator != 1 or abs(exponent) > 64:
        raise ValueError("not a size")
    return base**exponent.numerator


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["FloorDiv", "CleanDiv"], operator.floordiv),
    **dict.fromkeys(["Mod", "PythonMod"], operator.mod),
    **dict.fromkeys(["Div", "IntTrueDiv"], operator.truediv),
    **dict.fromkeys(["floor", "FloorToInt"], math.floor),
    **dict.fromkeys(["ceiling", "CeilToInt"], math.ceil),
    "Add": operator.add,
    "Sub": operator.sub,
    "Mult": operator.mul,
    "USub": operator.neg,
    "Pow": _power,
    "Max": max,
    "Min": min,
}


def size_of(text: str, symbols: Mapping[str, int]) -> int | None:
    """None if it needs another symbol, or is anything but arithmetic."""
    if text in symbols or len(text) > _LONGEST:
        return symbols.get(text)
    try:
        size = _value(ast.parse(text, mode="eval").body, symbols)
    except (SyntaxError, ValueError, KeyError, TypeError, ArithmeticError, RecursionError, MemoryError):
        return None
    return size.numerator if size.denominator == 1 and size >= 0 else None


def _value(tree: ast.expr, symbols: Mapping[str, int]) -> Fraction:
    match tree:
        case ast.Constant(int(number)):
            return Fraction(number)
        case ast.Name(name):
            return Fraction(symbols[name])
        case ast.BinOp(left, sign, right):
            name, operands = type(sign).__name__, [left, right]
        case ast.UnaryOp(prefix, operand):
            name, operands = type(prefix).__name__, [operand]
        case ast.Call(ast.Name(name), operands, []):
            pass
        case _:
            raise ValueError("not arithmetic")
    value = Fraction(_FUNCTIONS[name](*(_value(operand, symbols) for operand in operands)))
    if max(abs(value.numerator), value.denominator) > _LARGEST:
        raise OverflowError
    return value

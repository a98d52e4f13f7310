"""Reads the value of a flag. A setting in pyproject.toml is read in the same way."""

import math
import re
from argparse import ArgumentTypeError
from collections.abc import Callable

from inspector.diffing.limits import read_share
from inspector.exceptions import warn

_HERTZ = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9}


def count(text: str) -> int:
    if not text.isdecimal():
        raise ArgumentTypeError(f"{text!r} is not a whole number from 0 up")
    return int(text)


def numbers(text: str) -> list[int]:
    ranges = [[count(end.strip()) for end in part.split("-", 1)] for part in text.split(",")]
    if any(ends[0] > ends[-1] for ends in ranges):
        raise ArgumentTypeError(f"a range in {text!r} runs backwards")
    return [number for ends in ranges for number in range(ends[0], min(ends[-1], 10**7) + 1)]


def share(text: str) -> float:
    percent = text.rstrip().endswith("%")
    try:
        value = float(text.rstrip().removesuffix("%"))
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not a number such as 0.05 or 5%") from None
    if not percent and 1 <= value < math.inf:
        warn(f"a limit of {value:g} allows {value:,.0%}; write {value:g}% or {value:.0%} to say which you mean")
    return value / 100 if percent else value


def limit(text: str) -> str:
    """A share that `diff` allows. It is checked here and stays text, since 5.0 would not say that it was 500%."""
    try:
        read_share(text)
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None
    return text


def hertz(text: str) -> float:
    match = re.fullmatch(r"([\d_]*\.?\d*(?:e[+-]?\d+)?) *([kmg]?)(?:hz)?", text.strip().lower())
    try:
        return float(match[1]) * _HERTZ[match[2]] if match else float(text)
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not a clock rate such as 400MHz or 400e6") from None


def methods(text: str) -> str | list[str]:
    return [name.strip() for name in text.split(",")] if "," in text else text


def named(read: Callable[[str], object]) -> Callable[[str], tuple[str, object]]:
    """For [NAME=]VALUE. The name is empty if there is none."""

    def read_named(text: str) -> tuple[str, object]:
        name, _, value = text.rpartition("=")
        return name, read(value)

    return read_named

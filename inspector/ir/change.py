"""A change to how a model is deployed. It exists only as code, so that what is printed is what was run."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any


class Point(Enum):
    """Where in a deployment some code runs, in order. The code finds the variable of that name."""

    MODEL = auto()  # before it is exported or compiled
    CONVERSION = auto()  # in place of model.to(dtype)
    PROGRAM = auto()
    QUANTIZER = auto()
    TOOLCHAIN = auto()  # with the variables that the toolchain declares


@dataclass(frozen=True)
class Change:
    name: str
    point: Point
    code: str  # it opens with a comment that says where it goes
    layers: tuple[str, ...] = ()
    setting: str | None = None  # the variable that it sets anew, which makes an earlier change to that needless


@dataclass(frozen=True)
class Fix:
    """Changes that are made together. With none, the deployment is as the user has it."""

    changes: tuple[Change, ...] = ()

    def plus(self, change: Change) -> "Fix":
        kept = (one for one in self.changes if one.setting is None or one.setting != change.setting)
        return Fix(tuple(sorted((*kept, change), key=lambda one: one.point.value)))

    def at(self, *points: Point) -> "Fix":
        return Fix(tuple(change for change in self.changes if change.point in points))

    @property
    def name(self) -> str:
        return " + ".join(change.name for change in self.changes) or "none"

    @property
    def layers(self) -> list[str]:
        return list(dict.fromkeys(layer for change in self.changes for layer in change.layers))

    @property
    def code(self) -> str:
        return "\n\n".join(change.code for change in self.changes)

    def run(self, point: Point, /, **variables: Any) -> dict[str, Any]:
        """Runs its code for that point, and returns the variables as it leaves them."""
        exec(self.at(point).code, variables)
        return variables


@dataclass(frozen=True)
class Fault:
    """What a toolchain is told of one finding."""

    step: str  # empty if it is not known
    passes: tuple[str, ...]  # of that step, whose removal cures it
    modules: tuple[str, ...]  # the one that was named, and then those that may have been fused with it
    node: str | None


def set_literal(names: Iterable[str]) -> str:
    """Python's source for a set, with a name on each line. Names come from files, so they are always quoted."""
    lines = "".join(f"    {name!r},\n" for name in names)
    return f"{{\n{lines}}}" if lines else "set()"

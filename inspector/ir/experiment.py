"""What running parts of a model on parts of a toolchain has shown of one finding."""

import re
from dataclasses import dataclass, field
from typing import Any

from inspector.ir.finding import Place

_MOST_WORDS = 0.8
_OUR_WORDS = frozenset({"the", "target", "raised", "cannot", "take", "model", "RuntimeError"})


@dataclass(frozen=True)
class Runtime:
    """A built-in target as plain data, from which a script can set it up with none of our code."""

    name: str  # of the function in `inspector.targets`
    options: dict[str, Any] = field(default_factory=dict)  # text, numbers and lists of those


@dataclass(frozen=True)
class Experiment:
    stage: str  # with `place`, it says which finding this is about
    place: Place
    step: str = ""  # of the toolchain at fault, with its pass if that is known
    # The smallest part of the model that was seen to show the fault: some of the graph's nodes, or else a submodule.
    nodes: tuple[str, ...] = ()
    module: Any = None  # with the call that it got. It is not saved
    run: int = 0  # whose values the part was given
    runtime: Runtime | None = None
    tolerance: float = 0.0  # of the part's largest error over its largest value. The fault is well beyond it
    failure: str | None = None  # what the toolchain said, if the part crashes it
    cause: tuple[str, str] | None = None  # with its evidence, if the part showed one


def is_same_failure(known: str, said: str) -> bool:
    """Whether most words of a failure's message come again. Its names and numbers change with the model."""
    words, again = (set(re.findall(r"\b[A-Za-z]{3,}\b", text)) - _OUR_WORDS for text in (known, said))
    return len(words & again) >= _MOST_WORDS * len(words)

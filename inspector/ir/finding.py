"""What is wrong, and at which stage between the model and the output."""

from dataclasses import dataclass, field

from inspector.ir.graph import Node, Origin, Values
from inspector.ir.trace import Observation

INPUT, EXPORT, PRECISION, FAILURE, MEMORY, KERNEL = "input", "export", "precision", "failure", "memory", "kernel"
OUTPUT = "output"  # a result that has the wrong type or shape, or that is no faithful copy
NOT_COMPILED, TIME_LIMIT = "not compiled", "time limit"  # causes of failures
_READ_THE_MESSAGE = "correct what the message names, or try other options for the target"

Note = str  # what a reader should know, though it is no fault


@dataclass(frozen=True)
class Place:
    instruction: int | None = None
    node: str | None = None
    op: str | None = None
    origin: Origin = field(default_factory=Origin)

    @classmethod
    def of(cls, node: Node | None, observations: list[Observation]) -> "Place":
        """With the first of these instructions that ran the node."""
        if node is None:
            return cls()
        instruction = next((one.instruction for one in observations if node in one.nodes), None)
        return cls(instruction, node.name, node.op, node.origin)

    @classmethod
    def observed(cls, observation: Observation) -> "Place":
        name = observation.node.name if observation.node else None
        return cls(observation.instruction, name, observation.op, observation.origin)


@dataclass(frozen=True)
class Finding:
    stage: str
    place: Place
    cause: str
    evidence: str
    remedy: str
    points_to_repro: bool = False  # the remedy is to report it with the test that `repro` writes


def raised(error: str) -> Finding:
    """For a run in which the target raised an error."""
    return Finding(FAILURE, Place(), "unknown", f"the target raised {error}", _READ_THE_MESSAGE)


def not_compiled(error: str) -> Finding:
    return Finding(FAILURE, Place(), NOT_COMPILED, f"the target cannot take the model: {error}", _READ_THE_MESSAGE)


@dataclass(frozen=True)
class Hypothesis:
    """A way in which a sound kernel could have made a wrong output: it had other operands, or other arguments."""

    finding: Finding
    values: Values = field(default_factory=dict)
    node: Node | None = None  # in place of the one with its name
    is_proven: bool = False  # by the files, whether or not it reproduces the output
    is_guess: bool = False  # nothing but the output speaks for it, so it must explain nearly all of the error

"""All the runs in a dump. This is what a runtime provides, and all that the analyses know of it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NoReturn

import pandas as pd
from numpy.typing import NDArray

from inspector.exceptions import InspectorError, described, warn
from inspector.ir.experiment import Experiment
from inspector.ir.finding import Finding
from inspector.ir.graph import Graph, Node, Values
from inspector.ir.language import Generated
from inspector.ir.memory import MemoryPlan
from inspector.ir.trace import Trace
from inspector.ir.units import Clock
from inspector.ir.words import Words, words_of

if TYPE_CHECKING:
    from inspector.ir.inputs import GivenInputs

CONSTANT = "(constant)"  # the name of a method that has no instructions
EXPORTED_PROGRAM, EDGE_GRAPH = "the exported program", "the edge graph"  # before and after decomposition
RECORDED_GRAPH = "the recorded graph"  # the last that the files hold, if the program was changed after it

# The labels of what took time. `within` is the module that its time counts for, and `counted` says that this is part
# of the run's. The last six tell of operators that fell back to the CPU, and profiling/fallbacks.py explains them.
ITEM_COLUMNS = ["instruction", "kind", "name", "op", "module", "source", "backend", "node", "shape", "inferred"]
ITEM_COLUMNS += ["metadata", "foldable", "within", "own_unit", "counted"]
ITEM_COLUMNS += ["written", "call", "reason", "only_moves", "border", "across"]
FROM_CPU, TO_CPU = "from the CPU", "to the CPU"


@dataclass(frozen=True)
class Run:
    """What is known of a run without reading its tensors. Times are in ticks, and NaN where unknown."""

    number: int
    method: str | None
    complete: bool
    ticks: float
    load_ticks: float  # of the methods that were loaded just before it
    instructions: int
    tensors: int
    has_values: bool  # it logged tensors or numbers
    test_case: int | None  # the stored test case that it says it ran
    resets_state: bool  # its mutable buffers start afresh
    times_modules: bool  # its instructions are a model's modules, as `capture` writes them
    graph: Graph | None
    backends: Mapping[Node, str] = field(default_factory=dict)  # of the nodes that an instruction ran
    start: float = math.nan  # from any origin
    is_slowed_by_logging: bool = False  # it logged tensors while it was timed


@dataclass(frozen=True)
class Spans:
    """The timed items of one run, in the order that they ended."""

    item: NDArray[Any]  # its row in `Timings.items`
    start: NDArray[Any]  # on its own clock
    since_run_began: NDArray[Any]  # which means nothing if that is not the host's
    duration: NDArray[Any]
    is_instruction: NDArray[Any]


@dataclass(frozen=True)
class Timings:
    """Of the runs of one method.

    `items` has a row for each thing that took time, with the `ITEM_COLUMNS`.
    `samples` has a row for each item in each run, with its `count`, and its `total` and `own` ticks.
    """

    items: pd.DataFrame
    samples: pd.DataFrame
    spans: Callable[[int], Spans]  # by the run's number
    lengths: Mapping[int, float] = field(default_factory=dict)  # by number, if each run was made again to be timed

    def length(self, run: Run) -> float:
        """The ticks that its items share."""
        return self.lengths.get(run.number, run.ticks)


@dataclass(frozen=True)
class StoredModel:
    """Another form of the model that the files hold, such as the one before quantization."""

    graph: Callable[[], Graph]
    state_dict: Callable[[], dict[str, Any]]
    weights: Callable[[], Values]  # the same, by the graph's names


class Recording:
    """A runtime overrides what its files can answer. Every other question is refused with `lacking`."""

    lacking = "its files cannot answer this"
    how_to_log = "capture with a debug buffer"  # for a run that has no tensors
    totals: pd.DataFrame | None = None  # times by operator type, for a recording that has no runs
    salvage: str | None = None  # what became of damaged files, in words
    notes: tuple[str, ...] = ()  # what the reader of a diagnosis should know of how it was made
    experiments: tuple[Experiment, ...] = ()  # that a search made to explain its findings
    expects_graph = False  # a file with the graph was given, whether or not it is of use

    def __init__(self, files: dict[str, str | None], clock: Clock) -> None:
        """`files` has the names of the "dump" and of its companions, by role. They are shown, and never overwritten."""
        self.files, self.clock = files, clock
        self.name = str(files["dump"])
        self.doubts: list[str] = []

    def doubt(self, *doubts: str) -> None:
        """Warns once of each, and keeps it for the reports that follow."""
        for doubt in doubts:
            if doubt not in self.doubts:
                self.doubts.append(doubt)
                warn(doubt)

    @property
    def has_graph(self) -> bool:
        """Whether it holds the model's graph. `Run.graph` says which runs that is known to fit."""
        return False

    @property
    def has_tensors(self) -> bool:
        """Whether it holds the elements of the tensors that its runs logged."""
        return False

    @property
    def has_program(self) -> bool:
        """Whether it holds the compiled program, which `memory_plans` needs."""
        return False

    @property
    def is_own(self) -> bool:
        """Whether its traces are our own. Those may have findings even for a run with no graph or no tensors."""
        return False

    @property
    def is_from_a_prompt(self) -> bool:
        """Whether `generated` has the steps of its runs."""
        return False

    @property
    def words(self) -> Words:
        runs = self.runs if self.totals is None else []
        return words_of(next((run.graph for run in runs if run.graph), None))

    @property
    def graph_name(self) -> str:
        """What a message calls the source of the graph."""
        return self.name

    @property
    def runs(self) -> list[Run]:
        self._refuse()

    @property
    def run_count(self) -> int:
        return len(self.runs)

    @property
    def has_failure(self) -> bool:
        """Whether a run or a load may have failed, which even a dump with no tensors shows."""
        return not all(run.complete for run in self.runs) or bool(self.load_failures(others_ran=False))

    def run(self, number: int) -> Run:
        return self.runs[self.checked_number(number)]

    def checked_number(self, number: int) -> int:
        """A negative one counts from the end."""
        count = self.run_count
        if not hasattr(number, "__index__"):
            remedy = "give one such as 0, from those that runs() lists with their methods"
            if isinstance(number, str) and not number.isdecimal():
                remedy += ". For one layer, use show(name), or filter a table by its module column"
            raise InspectorError(f"a run goes by its number, and this is {described(number)}; {remedy}")
        if count == 0:
            raise InspectorError(f"{self.name}: has no runs; if a method failed to load, diagnose says why")
        if not -count <= number < count:
            raise InspectorError(f"{self.name}: has {count} runs, and none numbered {number}; they count from 0")
        return range(count)[number]

    def timings(self, runs: list[Run]) -> Timings:
        self._refuse()

    def trace(self, run: int, *, graph: bool = True, tensors: bool = True) -> Trace:
        """Raises if a part that is asked for is absent. Leaving one out spares the files that it needs."""
        self._refuse()

    def check_unchanged(self) -> None:
        """Raises if a file whose bytes are mapped, and not copied, has been written to since it was loaded."""

    def sizes(self, run: int) -> dict[str, int]:
        """What the graph's dynamic sizes were, by their expressions, as far as logged shapes or given inputs show."""
        return {}

    def memory_plans(self) -> list[MemoryPlan]:
        """One for each method of the program."""
        self._refuse()

    def require_graph(self) -> None:
        """Raises unless the model's graph is known for some run."""
        self._refuse()

    @property
    def inputs(self) -> GivenInputs | None:
        """Those that the user gave."""
        return None

    def test_cases(self, run: int) -> tuple[list[Any], Values | None]:
        """The expected outputs that the files hold for a run's method, and the inputs of the first of them."""
        return [], None

    def float_outputs(self, run: int) -> list[Any] | None:
        """What the user's float model returned, if the graph was quantized or narrowed from that."""
        return None

    def generated(self, run: int) -> Generated | None:
        """What the user's language model gave at this step of its own text, if the runs were made from a prompt."""
        return None

    def stored_models(self) -> dict[str, StoredModel]:
        """By name: "<label>/<method>" for those that the user stored."""
        return {}

    def earlier_models(self, run: int) -> dict[str, StoredModel]:
        """A run's method on the way to its graph, oldest first: the exported program, the edge graph."""
        return {}

    def load_failures(self, others_ran: bool) -> list[Finding]:
        """Of the methods that may have been the last to be loaded, if no run followed.

        If `others_ran`, a method may simply not have been called, so only a known obstacle counts.
        """
        return []

    def outputs(self, run: int) -> list[Any]:
        self._refuse()

    def values(self, instruction: int, run: int, iteration: int) -> list[Any]:
        self._refuse()

    def events(self) -> pd.DataFrame:
        self._refuse()

    def nodes(self) -> pd.DataFrame:
        self._refuse()

    def allocations(self) -> pd.DataFrame:
        self._refuse()

    def _refuse(self) -> NoReturn:
        raise InspectorError(f"{self.name}: {self.lacking}")


def by_method(runs: list[Run]) -> dict[str | None, list[Run]]:
    found: dict[str | None, list[Run]] = {}
    for run in runs:
        found.setdefault(run.method, []).append(run)
    return found


def run_table(recording: Recording, unit: str | None) -> pd.DataFrame:
    runs, (unit, ticks_per_unit) = recording.runs, recording.clock.conversion(unit)
    columns = {
        "run": pd.Series([run.number for run in runs], dtype="int64"),
        "method": [run.method for run in runs],
        "duration": pd.Series([run.ticks for run in runs], dtype=float) / ticks_per_unit,
        "load_time": pd.Series([run.load_ticks for run in runs], dtype=float) / ticks_per_unit,
        "unit": unit,
        "complete": pd.Series([run.complete for run in runs], dtype=bool),
        "instructions": pd.Series([run.instructions for run in runs], dtype="int64"),
        "tensors": pd.Series([run.tensors for run in runs], dtype="int64"),
        "bundled_input": pd.Series([run.test_case for run in runs], dtype="Int64"),
    }
    return pd.DataFrame(columns)

"""Works out which method each run executed. A dump does not say, so each of the record's is tried."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from inspector.exceptions import InspectorError, option
from inspector.ir.recording import CONSTANT
from inspector.runtimes.executorch.etdump.events import MISSING, Events
from inspector.runtimes.executorch.etdump.runs import (
    JUMP_CALL,
    MODULE_CALL,
    RunRows,
    Step,
    fingerprint,
    run_outputs,
    run_steps,
)
from inspector.runtimes.executorch.etrecord.record import Method, Record
from inspector.runtimes.executorch.pairing.dataflow import program_misfit
from inspector.runtimes.executorch.pairing.instructions import (
    Misfit,
    describe_steps,
    doubtful,
    map_instructions,
    outline_misfit,
)
from inspector.runtimes.executorch.pairing.links import InstructionMap
from inspector.runtimes.executorch.program.reader import CompiledMethod, Program


@dataclass(frozen=True, eq=False)
class MethodMatch:
    """What a run is known to be. Without a pairing, `problem` says why and what to do."""

    method: str | None
    pairing: InstructionMap | None = None
    problem: str = ""
    is_foreign: bool = False  # the record is of no use for it
    compiled: CompiledMethod | None = None
    doubt: str | None = None  # about a pairing that is used all the same


@dataclass(frozen=True)
class Matching:
    matches: list[MethodMatch]  # one a run
    doubts: list[str]


class MethodMatcher:
    def __init__(
        self,
        events: Events,
        runs: list[RunRows],
        record: Record | None,
        program: Program | None,
        method: str | Sequence[str] | None,
    ) -> None:
        self._events, self._runs, self._record, self._program = events, runs, record, program
        self._stated = isinstance(method, Sequence) and not isinstance(method, str)
        self._wanted = [method] * len(runs) if method is None or isinstance(method, str) else list(method)
        if len(self._wanted) != len(runs):
            raise InspectorError(
                f"{events.name}: has {len(runs)} runs, and {len(self._wanted)} methods were named; name one a run"
            )
        if record is not None and (unknown := set(self._wanted) - {None, *record.methods}):
            raise InspectorError(f"{record.name}: has no method {unknown.pop()!r}; choose {_either(record.methods)}")

    @cached_property
    def matching(self) -> Matching:
        """Runs that executed the same instructions on the same shapes share their match."""
        firsts: dict[object, RunRows] = {}
        models = [
            firsts.setdefault((wanted, fingerprint(self._events, run), run.complete), run).number
            for wanted, run in zip(self._wanted, self._runs, strict=True)
        ]
        compiled, doubts, found = {}, [], {}
        for run in firsts.values():
            compiled[run.number], doubt = self._compiled(run)
            doubts.append(doubt)
            if self._record:
                found[run.number] = self._identify(self._record, run, compiled[run.number])

        real = [match for match in found.values() if match.method != CONSTANT]
        if not found or (real and all(match.is_foreign for match in real)):
            problem = real[0].problem if real else ""
            alone = self._without_record(list(firsts.values()), compiled)
            found = {number: replace(match, problem=problem, is_foreign=True) for number, match in alone.items()}
            doubts.append(problem and f"{problem}. The dump is read without it")
        else:
            doubts += [match.doubt or match.problem for match in real]
            nameless = [number for number, match in found.items() if match.method is None] if len(found) > 1 else []
            found |= {number: replace(found[number], method=f"unnamed {n}") for n, number in enumerate(nameless, 1)}
        return Matching([found[number] for number in models], list(dict.fromkeys(filter(None, doubts))))

    def check_record(self) -> None:
        """Raises if the record is of no use for any run."""
        matches = self.matching.matches
        if matches and all(match.is_foreign for match in matches):
            raise InspectorError(matches[0].problem)

    def pairing(self, run: RunRows) -> InstructionMap:
        match = self.matching.matches[run.number]
        if match.pairing is None:
            raise InspectorError(match.problem)
        return match.pairing

    def _compiled(self, run: RunRows) -> tuple[dict[str, CompiledMethod], str | None]:
        """The program's methods that the run could be of or, if there is none, a doubt."""
        if self._program is None:
            return {}, None
        steps, methods = run_steps(self._events, run), self._program.methods
        misfits = {name: program_misfit(method, steps, run.complete) for name, method in methods.items()}
        if fitting := {name: methods[name] for name, misfit in misfits.items() if misfit is None}:
            return fitting, None
        reason = misfits.get("forward") or next(iter(misfits.values()), "it has no methods")
        return {}, (
            f"{self._program.name}: not the program of run {run.number} of {self._events.name} ({reason}); "
            "give the .pte file that the device loaded. The run is read without it"
        )

    def _identify(self, record: Record, run: RunRows, compiled: dict[str, CompiledMethod]) -> MethodMatch:
        steps, wanted = run_steps(self._events, run), self._wanted[run.number]
        if run.complete and not steps and (self._events.spans.instruction != MISSING).any():
            problem = f"{self._events.name}: the run is of a method that only returns constants; choose another run"
            return MethodMatch(CONSTANT, problem=problem)
        methods = [method for method in record.methods.values() if not self._stated or method.name == wanted]
        methods = [method for method in methods if method.name in compiled] or methods
        try:
            tried = {
                method.name: self._try(record, method, run, steps, compiled.get(method.name)) for method in methods
            }
        except InspectorError as error:  # its graph cannot be read
            return MethodMatch(None, problem=str(error), is_foreign=True)
        fitting = {name: result for name, result in tried.items() if not isinstance(result, Misfit)}
        if not fitting and all(_has_lost_its_map(record, method) for method in methods):
            return MethodMatch(None, problem=record.empty_map(), is_foreign=True)
        if not fitting:
            misfits = [result for result in tried.values() if isinstance(result, Misfit)]
            misfit = misfits[0] if misfits else Misfit("it has no methods")
            return MethodMatch(None, problem=self._refusal(record, run, misfit, bool(compiled)), is_foreign=True)
        doubts = {name: doubtful(pairing, steps) if pairing else [] for name, pairing in fitting.items()}
        best = [name for name in fitting if len(doubts[name]) == min(map(len, doubts.values()))]
        if wanted not in best and len(best) > 1:
            problem = (
                f"{self._events.name}: a run could be of method {_either(best)}; say which with {option('method')}"
            )
            return MethodMatch(None, problem=problem)
        name = wanted if wanted in best and wanted is not None else best[0]
        if fitting[name] is None:
            return MethodMatch(name, problem=record.graphless(name))
        doubt = None
        if doubts[name]:
            doubt = (
                f"{record.name}: the graph does not account for {describe_steps(doubts[name])} of {self._events.name}. "
                "Either a compiler pass changed the graph after it was recorded, or this is another model's record"
            )
        return MethodMatch(name, fitting[name], compiled=compiled.get(name), doubt=doubt)

    def _refusal(self, record: Record, run: RunRows, misfit: Misfit, has_program: bool) -> str:
        which = f"run {run.number} of {self._events.name} ({misfit.reason})"
        if not misfit.may_be_relaid:
            remedy = "give the record saved by the export that made the program on the device"
            return f"{record.name}: not the record of {which}; {remedy}"
        remedy = "give such passes to to_edge_transform_and_lower, which records their result"
        if not has_program:
            remedy = f"give the .pte file with {option('program')}, or {remedy}"
        return (
            f"{record.name}: its graph is not that of {which}. Either a pass moved permutes or views after the graph "
            f"was recorded, or this is another model's record; {remedy}"
        )

    def _try(
        self, record: Record, method: Method, run: RunRows, steps: list[Step], compiled: CompiledMethod | None
    ) -> InstructionMap | Misfit | None:
        """None if the method fits as far as can be told without its graph."""
        if misfit := outline_misfit(method, steps, run.complete):
            return misfit
        if method.program is not None:
            return map_instructions(method, record.graph(method), steps, run_outputs(self._events, run), compiled)
        operators = {step.instruction for step in steps if step.kernel}
        if len(operators - {*method.kernels, *method.delegates}) > len(operators) / 2:
            return Misfit("most of the run's kernels are not in the record")
        return None

    def _without_record(
        self, runs: list[RunRows], compiled: dict[int, dict[str, CompiledMethod]]
    ) -> dict[int, MethodMatch]:
        """Only a program has the methods' names, but runs of different code must not be averaged together."""
        programs: list[dict[int, object]] = []  # what each instruction of each is, as far as its runs show
        belongs = {}
        for run in runs:
            steps = run_steps(self._events, run)
            code: dict[int, object] = {step.instruction: (step.call, step.kernel) for step in steps}
            may_skip = not run.complete or any(step.call in (JUMP_CALL, MODULE_CALL) for step in steps)
            same = [index for index, known in enumerate(programs) if _is_same_code(known, code, may_skip)]
            belongs[run.number] = same[0] if same else len(programs)
            if same:
                programs[same[0]] = code | programs[same[0]]
            else:
                programs.append(code)
        unnamed = [MethodMatch(f"unnamed {index + 1}" if len(programs) > 1 else None) for index in range(len(programs))]
        trusted = self._stated or len(programs) == 1  # one name cannot be that of several programs
        found = {}
        for number, index in belongs.items():
            if (name := self._wanted[number]) and trusted:
                found[number] = MethodMatch(name, compiled=compiled[number].get(name))
            elif len(compiled[number]) == 1:
                (method,) = compiled[number].values()
                found[number] = MethodMatch(method.name, compiled=method)
            else:
                found[number] = unnamed[index]
        return found


def _is_same_code(known: dict[int, object], code: dict[int, object], may_skip: bool) -> bool:
    """A run that stops early or takes branches shows only some of its method's instructions."""
    return all(known[index] == code[index] for index in known.keys() & code) if may_skip else known == code


def _has_lost_its_map(record: Record, method: Method) -> bool:
    """A method that is all branches and loops has an empty map by rights."""
    if method.kernels or any(delegate.handles for delegate in method.delegates.values()):
        return False
    return method.program is None or not any(node.bodies for node in record.graph(method).nodes)


def _either(names: Sequence[str] | dict[str, Method]) -> str:
    return " or ".join(map(repr, names))

"""Works out which method each run executed. A dump does not say, so each of the record's is tried."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from inspector.exceptions import InspectorError, warn
from inspector.formats.etrecord import Method, Record
from inspector.formats.events import MISSING, Events
from inspector.formats.program import CompiledMethod, Program
from inspector.formats.runs import JUMP_CALL, MODULE_CALL, Run, Step, fingerprint, run_outputs, run_steps
from inspector.mapping.dataflow import program_misfit
from inspector.mapping.links import Plan
from inspector.mapping.plans import Misfit, describe_steps, doubtful, make_plan, outline_misfit

CONSTANT = "(constant)"  # a method with no instructions. Records do not list those.


@dataclass(frozen=True, eq=False)
class Identity:
    """What a run is known to be. Without a plan, `problem` says why and what to do."""

    method: str | None
    plan: Plan | None = None
    problem: str = ""
    is_foreign: bool = False  # the record is of no use for it
    compiled: CompiledMethod | None = None


class Mapper:
    def __init__(
        self,
        events: Events,
        runs: list[Run],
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
    def identities(self) -> list[Identity]:
        """One a run. Runs that executed the same instructions on the same shapes share theirs."""
        firsts: dict[object, Run] = {}
        keys = zip(self._wanted, (fingerprint(self._events, run) for run in self._runs), strict=True)
        models = [firsts.setdefault((key, run.complete), run).number for key, run in zip(keys, self._runs, strict=True)]
        compiled = {run.number: self._compiled(run) for run in firsts.values()}
        found = {
            run.number: self._identify(self._record, run, compiled[run.number])
            for run in firsts.values()
            if self._record
        }
        problems = [identity.problem for identity in found.values() if identity.problem and identity.method != CONSTANT]
        if not found or (problems and all(one.is_foreign or one.method == CONSTANT for one in found.values())):
            alone = self._without_record(list(firsts.values()), compiled)
            found = {
                number: replace(one, problem="".join(problems[:1]), is_foreign=True) for number, one in alone.items()
            }
            problems = [f"{problem}. The dump is read without it" for problem in problems[:1]]
        elif len(found) > 1:
            nameless = [number for number, identity in found.items() if identity.method is None]
            found |= {number: replace(found[number], method=f"unnamed {n}") for n, number in enumerate(nameless, 1)}
        for problem in dict.fromkeys(problems):
            warn(problem)
        return [found[number] for number in models]

    def check_record(self) -> None:
        """Raises if the record is of no use for any run."""
        if self.identities and all(identity.is_foreign for identity in self.identities):
            raise InspectorError(self.identities[0].problem)

    def plan(self, run: Run) -> Plan:
        identity = self.identities[run.number]
        if identity.plan is None:
            raise InspectorError(identity.problem)
        return identity.plan

    def _compiled(self, run: Run) -> dict[str, CompiledMethod]:
        """The program's methods that the run could be of."""
        if self._program is None:
            return {}
        steps, methods = run_steps(self._events, run), self._program.methods
        misfits = {name: program_misfit(method, steps, run.complete) for name, method in methods.items()}
        if all(misfits.values()):
            reason = misfits.get("forward") or next(iter(misfits.values()), "it has no methods")
            warn(
                f"{self._program.name}: not the program of run {run.number} of {self._events.name} ({reason}); "
                "give the .pte file that the device loaded. The run is read without it"
            )
        return {name: methods[name] for name, misfit in misfits.items() if misfit is None}

    def _identify(self, record: Record, run: Run, compiled: dict[str, CompiledMethod]) -> Identity:
        steps, wanted = run_steps(self._events, run), self._wanted[run.number]
        if run.complete and not steps and (self._events.spans.instruction != MISSING).any():
            problem = f"{self._events.name}: the run is of a method that only returns constants; choose another run"
            return Identity(CONSTANT, problem=problem)
        methods = [method for method in record.methods.values() if not self._stated or method.name == wanted]
        methods = [method for method in methods if method.name in compiled] or methods
        try:
            tried = {
                method.name: self._try(record, method, run, steps, compiled.get(method.name)) for method in methods
            }
        except InspectorError as error:  # its graph cannot be read
            return Identity(None, problem=str(error), is_foreign=True)
        fitting = {name: result for name, result in tried.items() if not isinstance(result, Misfit)}
        if not fitting and all(_has_lost_its_map(record, method) for method in methods):
            return Identity(None, problem=record.empty_map(), is_foreign=True)
        if not fitting:
            reasons = [result.reason for result in tried.values() if isinstance(result, Misfit)] or [
                "it has no methods"
            ]
            return Identity(
                None,
                problem=f"{record.name}: not the record of run {run.number} of {self._events.name} ({reasons[0]}); "
                "give the record saved by the export that made the program on the device",
                is_foreign=True,
            )
        doubts = {name: doubtful(plan, steps) if plan else [] for name, plan in fitting.items()}
        best = [name for name in fitting if len(doubts[name]) == min(map(len, doubts.values()))]
        if wanted not in best and len(best) > 1:
            problem = (
                f"{self._events.name}: a run could be of method {_either(best)}; say which with method= or --method"
            )
            return Identity(None, problem=problem)
        name = wanted if wanted in best and wanted is not None else best[0]
        if fitting[name] is None:
            return Identity(name, problem=record.graphless(name))
        if doubts[name]:
            warn(
                f"{record.name}: the graph does not account for {describe_steps(doubts[name])} of {self._events.name}. "
                "Either a compiler pass changed the graph after it was recorded, or this is another model's record"
            )
        return Identity(name, fitting[name], compiled=compiled.get(name))

    def _try(
        self, record: Record, method: Method, run: Run, steps: list[Step], compiled: CompiledMethod | None
    ) -> Plan | Misfit | None:
        """None if the method fits as far as can be told without its graph."""
        if misfit := outline_misfit(method, steps, run.complete):
            return misfit
        if method.program is not None:
            return make_plan(method, record.graph(method), steps, run_outputs(self._events, run), compiled)
        operators = {step.instruction for step in steps if step.kernel}
        if len(operators - {*method.kernels, *method.delegates}) > len(operators) / 2:
            return Misfit("most of the run's kernels are not in the record")
        return None

    def _without_record(self, runs: list[Run], compiled: dict[int, dict[str, CompiledMethod]]) -> dict[int, Identity]:
        """Only a program has the methods' names, but runs of different code must not be averaged together."""
        programs: list[dict[int, object]] = []
        belongs = {}
        for run in runs:
            steps = run_steps(self._events, run)
            code: dict[int, object] = {step.instruction: (step.call, step.kernel) for step in steps}
            partial = not run.complete or any(step.call in (JUMP_CALL, MODULE_CALL) for step in steps)
            same = (
                index
                for index, known in enumerate(programs)
                if known == code or (partial and all(known.get(key, value) == value for key, value in code.items()))
            )
            belongs[run.number] = index = next(same, len(programs))
            programs[index : index + 1] = [{**code, **(programs[index] if index < len(programs) else {})}]
        unnamed = [Identity(f"unnamed {index + 1}" if len(programs) > 1 else None) for index in range(len(programs))]
        trusted = self._stated or len(programs) == 1  # one name cannot be that of several programs
        found = {}
        for number, index in belongs.items():
            if (name := self._wanted[number]) and trusted:
                found[number] = Identity(name, compiled=compiled[number].get(name))
            elif len(compiled[number]) == 1:
                (method,) = compiled[number].values()
                found[number] = Identity(method.name, compiled=method)
            else:
                found[number] = unnamed[index]
        return found


def _has_lost_its_map(record: Record, method: Method) -> bool:
    """A method that is all branches and loops has an empty map by rights."""
    if method.kernels or any(delegate.handles for delegate in method.delegates.values()):
        return False
    return method.program is None or not any(node.bodies for node in record.graph(method).nodes)


def _either(names: Sequence[str] | dict[str, Method]) -> str:
    return " or ".join(map(repr, names))

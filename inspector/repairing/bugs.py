"""Finds a way round the faults of a compiler or a backend. `locate` names them, and says when they are gone."""

import math
import warnings

import pandas as pd

from inspector.accuracy.diagnosis.findings import FAULTY, HEALTHY, Findings
from inspector.ir.change import Fault
from inspector.locating.locate import located
from inspector.render.text import module_name, short_op
from inspector.repairing.bench import Bench, Search, Trial, by_cost, is_clearly_less

_MOST_ROUNDS = 3  # one fault can hide another, as a crash does
# Outputs that are this near show nothing of a fault, such as one in a buffer, so they cannot show its cure.
_SOUND = 1e-4
_NEARER = 10  # a cure leaves at most so many times the error of the best
_IDENTITY = ["stage", "module", "step"]  # of a fault. Its node may get another name with a change
_UNEXAMINED = "not examined by locate"


class BugSearch(Search):
    def __init__(self, bench: Bench) -> None:
        self._bench = bench

    def run(self) -> None:
        bench = self._bench
        for trial in bench.trials.values() if bench.goal.needs_locate else ():
            trial.objection = _UNEXAMINED
        if not bench.will_do(bench.baseline):
            work_round_bugs(bench, bench.baseline)

    def objection(self, trial: Trial, runs: list[int]) -> str | None:
        return _objection(_findings(self._bench, trial, runs)) if self._bench.goal.needs_locate else None


def work_round_bugs(bench: Bench, current: Trial) -> Trial:
    """Returns the trial with the fewest faults, or else one that meets the user's goal."""
    findings = _examine(bench, current)
    for _ in range(_MOST_ROUNDS):
        if bench.will_do(current):
            break
        trials = []
        for change in bench.model.workarounds(current.fix, _faults(findings)):
            trials.append(trial := bench.trial(current.fix.plus(change)))
            trial.objection = _UNEXAMINED if bench.goal.needs_locate else None
        if any(map(bench.will_do, trials)):
            return bench.best
        examined = []
        for trial in _by_promise(bench, trials, current):
            examined.append((trial, _examine(bench, trial)))
            if examined[-1][1].verdict != FAULTY:
                break
        better = [pair for pair in examined if _is_progress(findings, pair[1])]
        if not better:
            break
        current, findings = min(better, key=lambda pair: len(pair[1].grouped))
    if not bench.will_do(current):
        bench.notes += _remaining(findings)
    return current


def _examine(bench: Bench, trial: Trial) -> Findings:
    trial.objection = _UNEXAMINED if bench.goal.needs_locate else None  # which stands if the budget ends
    findings = _findings(bench, trial, bench.seen)
    trial.objection = _objection(findings) if bench.goal.needs_locate else None
    return findings


def _findings(bench: Bench, trial: Trial, runs: list[int]) -> Findings:
    work = f"locating what is wrong with {trial.fix.name}" if trial.fix.changes else "locating what is wrong"
    pace = bench.budget.start(work)
    subject, target = bench.model.for_locate(trial.fix, runs)
    with warnings.catch_warnings(action="ignore"):  # they were given as the model was first run
        findings, _ = located(
            subject.model, subject.inputs, target, None, None, None, pace.timeout, bench.budget.left, subject.signature
        )
    bench.budget.check(work)
    return findings


def _objection(findings: Findings) -> str | None:
    if findings.verdict == HEALTHY:
        return None
    return f"a fault in {_place(findings.table.iloc[0])}" if findings.verdict == FAULTY else "locate is inconclusive"


def _faults(findings: Findings) -> list[Fault]:
    faults = []
    for rows in findings.grouped:
        row = rows.astype(object).where(rows.notna(), None).iloc[0]
        step, _, passes = (row["step"] or "").partition(": ")
        fused = [] if row["culprit"] is None else findings.culprits["layers"][row["culprit"]]
        modules = tuple(dict.fromkeys(module for module in (row["module"], *fused) if module is not None))
        faults.append(Fault(step, tuple(filter(None, passes.split(" and "))), modules, row["node"]))
    return faults


def _by_promise(bench: Bench, trials: list[Trial], current: Trial) -> list[Trial]:
    """Those that may have cured it: the most exact first, and the cheapest first among those.

    With a guilty pass off, another may do the very same, so such a trial is worth a look even if nothing has changed.
    """

    def error(trial: Trial) -> float:
        return max(trial.errors.get(run, math.inf) for run in bench.seen)

    def may_have_helped(trial: Trial) -> bool:
        turns_a_pass_off = any(change.setting for change in trial.fix.changes if change not in current.fix.changes)
        is_nearer = error(trial) < _SOUND or is_clearly_less(error(trial), error(current))
        return is_nearer or turns_a_pass_off or bool(current.failure)

    hopeful = [trial for trial in trials if not trial.failure and may_have_helped(trial)]
    least = min(map(error, hopeful), default=0.0)
    return sorted(by_cost(hopeful), key=lambda trial: error(trial) > max(_NEARER * least, _SOUND))


def _is_progress(before: Findings, after: Findings) -> bool:
    """Whether one of the faults is gone, even if it has let another show."""
    known, found = ({tuple(map(str, row)) for row in one.table[_IDENTITY].values} for one in (before, after))
    return not known <= found


def _remaining(findings: Findings) -> list[str]:
    if findings.verdict == HEALTHY:
        return ["locate finds no fault: the target computes what the model says, within its own rounding."]
    if findings.verdict != FAULTY:
        return ["locate cannot tell whether the target is right. Run it to see why, or give a goal to measure by."]
    rows = (rows.iloc[0] for rows in findings.grouped[:_MOST_ROUNDS])
    return [f"A fault remains in {_place(row)}: {row['evidence']}. To fix it, {row['remedy']}." for row in rows]


def _place(row: "pd.Series[str]") -> str:
    names = (module_name(row["module"]), short_op(row["op"]), row["node"])
    module, op, node = (name if isinstance(name, str) else None for name in names)
    return (f"{module} ({op})" if module and op else module or node) or "the model"

"""Asks every stage but the kernels' what is wrong with a run that has been judged."""

import math
from dataclasses import dataclass
from functools import cache

from inspector.accuracy.judging.check import Check
from inspector.accuracy.judging.judge import Judgement
from inspector.accuracy.output_errors import stored_case_of
from inspector.accuracy.run_results import RunResults
from inspector.accuracy.stages.conversion import conversion_finding
from inspector.accuracy.stages.export import ExportCheck, ExportGap
from inspector.accuracy.stages.failure import failure_finding
from inspector.accuracy.stages.inputs import logged_input_finding, size_finding
from inspector.accuracy.stages.precision import precision_finding, quantizing_finding, rounding_finding
from inspector.accuracy.stages.stored_outputs import stored_outputs_finding, unreplayed_finding
from inspector.ir.finding import INPUT, Finding, Note
from inspector.ir.inputs import leaves
from inspector.ir.trace import Trace


@dataclass(frozen=True)
class StageFindings:
    findings: list[Finding]
    notes: list[Note]


def stage_findings(results: RunResults, export: ExportCheck, judgement: Judgement) -> StageFindings:
    trace = judgement.trace
    checks = [*judgement.checks.values(), *(check for _, check in judgement.returned)]
    wrong_size = size_finding(trace)
    found: list[Finding | Note | None] = [
        wrong_size,
        logged_input_finding(trace),
        *(check.finding for check in checks),
        *trace.findings,
        failure_finding(trace, judgement.at_failure),
    ]
    # The graphs need not mean anything for inputs that the export does not allow.
    if trace.complete and not wrong_size:
        found.append(_export(export, judgement, checks))
        found += _precision(results, judgement, checks)
        is_sound = not any(isinstance(one, Finding) for one in found) and not any(check.faulty for check in checks)
        if is_sound and trace.graph.has_dataflow and not trace.is_converted:
            found.append(_stored_outputs(results, trace, checks))
    findings = _distinct([one for one in found if isinstance(one, Finding)])
    return StageFindings(findings, [one for one in found if isinstance(one, Note)])


def _export(export: ExportCheck, judgement: Judgement, checks: list[Check]) -> Finding | Note | None:
    outcome = export.check(judgement.trace, judgement.start, judgement.final)
    if not isinstance(outcome, ExportGap):
        return outcome
    is_listed_as_unchecked = outcome.unknown and any(check.unknown == outcome.unknown for check in checks)
    return None if is_listed_as_unchecked else outcome.note


def _precision(results: RunResults, judgement: Judgement, checks: list[Check]) -> list[Finding | Note | None]:
    trace, found = judgement.trace, list[Finding | Note | None]()
    is_sound = not any(check.faulty or check.finding for check in checks)
    if trace.is_converted:
        if not is_sound:  # a faulty kernel is reason enough for a wrong output
            return []
        expected, accumulated = results.recording.test_cases(trace.run)[0][trace.run], results.accumulated(trace.run)
        if any(check.is_waived for check in checks):
            # In another type, a model draws other random numbers. The reference borrows the target's.
            expected = results.reference(trace.run).outputs
        return [conversion_finding(trace, judgement.start, expected, accumulated, results.policy.overall)]
    # A backend that skips roundings may have had no overflow, so a faulty kernel is the better reason.
    has_better_reason = not is_sound and any(one.skips_roundings for one in trace.arithmetic.values())
    if not (has_better_reason or any(check.refutes or check.is_misshapen for check in checks)):
        found.append(precision_finding(trace, judgement.start))
    if any(one.is_quantized for one in trace.arithmetic.values()) and not results.policy.states_precision:
        accumulated = results.accumulated(trace.run)
        found.append(quantizing_finding(trace, accumulated.observations, accumulated.outputs, is_sound))
    elif is_sound and any(check.narrow_type for check in checks):
        accumulated = results.accumulated(trace.run)
        found.append(rounding_finding(trace, accumulated.observations, accumulated.outputs))
    return found


def _stored_outputs(results: RunResults, trace: Trace, checks: list[Check]) -> Finding | Note | None:
    is_arbitrary = any(check.is_waived for check in checks)
    follows_other_runs = bool(trace.graph.state and trace.run) and not trace.is_own
    if is_arbitrary or follows_other_runs:
        return None
    case = stored_case_of(results, trace)
    if case is None:
        return None
    stored = leaves(results.recording.test_cases(trace.run)[0][case : case + 1])
    if trace.is_own and (unreplayed := {check.unknown.op for check in checks if check.unknown and check.unknown.op}):
        return unreplayed_finding(trace, stored, unreplayed)
    bounds = [check.allowed for check in checks if math.isfinite(check.allowed) and not check.narrow_type]
    replayed = cache(lambda: results.reference(trace.run).outputs)
    return stored_outputs_finding(trace, case, stored, max(bounds, default=0.0), replayed)


def _distinct(findings: list[Finding]) -> list[Finding]:
    """One mistake in the inputs shows at each of their readers. The first of those stands for it."""
    by_mistake = {one.cause if one.stage == INPUT else one: one for one in reversed(findings)}
    return list(reversed(by_mistake.values()))

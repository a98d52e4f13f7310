"""What the diagnosis of a run says of each output. Every view goes by this, so that none contradicts another."""

from dataclasses import replace

from inspector.accuracy.diagnosis.explanation import Explanation
from inspector.accuracy.judging.check import Check
from inspector.accuracy.stages.conversion import module_finding
from inspector.ir.finding import Finding
from inspector.ir.names import observation_at
from inspector.ir.trace import Observation, Trace, ValueKey


def blames_the_type(trace: Trace) -> bool:
    """Whether each module was held to its result in the model's own type, so that a wrong one is no kernel's fault."""
    return trace.is_converted and not trace.graph.has_dataflow


def diagnosed_checks(trace: Trace, explanation: Explanation) -> dict[ValueKey, Check]:
    """The run's checks, with no verdict on a kernel where the diagnosis gives none."""
    return {
        key: replace(check, faulty=None) if explanation.is_void or (check.faulty and blames_the_type(trace)) else check
        for key, check in explanation.checks.items()
    }


def findings_by_output(trace: Trace, explanation: Explanation) -> dict[Observation, list[Finding]]:
    """The findings of every stage but the kernels', each at its own place and then at the outputs that it spoils."""
    placed = [(observation_at(trace, finding.place), finding) for finding in explanation.findings]
    if explanation.findings:  # a suspicion may have voided those of the checks
        checks = explanation.checks
        placed += [(trace.observed.get(key), check.finding) for key, check in checks.items() if check.finding]
    if blames_the_type(trace):
        wrong = [(trace.observed[key], cause) for key, cause in explanation.causes.items() if key in trace.observed]
        placed += [(one, module_finding(one, cause.name, cause.evidence)) for one, cause in wrong]
    found: dict[Observation, list[Finding]] = {}
    for observation, finding in placed:
        if observation and finding not in found.setdefault(observation, []):
            found[observation].append(finding)
    return found


def finding_stages(trace: Trace, explanation: Explanation) -> list[str | None]:
    """For each of the trace's observations, the stage of the first such finding that it shows."""
    stages = {one: findings[0].stage for one, findings in findings_by_output(trace, explanation).items()}
    return [stages.get(one) for one in trace.observations]

"""Settles by experiment what neither the files nor the user say: a backend's precision, and who shares a buffer."""

from collections.abc import Callable

from inspector.accuracy.judging.judge import judge_run
from inspector.accuracy.judging.policy import Policy
from inspector.accuracy.state import common_buffers
from inspector.ir.recording import Recording, Run

FaultCount = Callable[[int], int]  # given a run, how many of its outputs are faulty


def with_inferred_precision(recording: Recording, policy: Policy, backend: str) -> Policy:
    """The policy for a backend that may compute in any type: float32, unless its first run shows a narrow one.

    A narrow type shows in most of its products. A few that are off by as much are faulty.
    """
    runs = [run for run in recording.runs if run.has_values and backend in run.backends.values()]
    if not runs:
        return policy
    trace = recording.trace(runs[0].number)
    checks = judge_run(trace, policy).checks
    products = [key for key in checks if any(node.info.is_product for node in trace.observed[key].all_nodes)]
    narrow = [key for key in products if checks[key].narrow_type]
    if 2 * len(narrow) > len(products):
        return policy
    return policy.with_default_precision("float32")


def shared_buffers(runs: list[Run], faults_if_shared: Callable[[frozenset[str]], FaultCount]) -> frozenset[str]:
    """The keys of the buffers of which all methods use one copy.

    That is up to the application, so no file says. Both ways are tried, until one leaves fewer faults in a run.
    """
    common, none = common_buffers(runs), frozenset[str]()
    if not common:
        return none
    faults_apart, faults_together = faults_if_shared(none), faults_if_shared(common)
    for run in runs:
        if run.graph and run.has_values:
            apart, together = faults_apart(run.number), faults_together(run.number)
            if together != apart:
                return common if together < apart else none
    return none

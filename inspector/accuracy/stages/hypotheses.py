"""Gathers the stages that could explain a wrong output, for the judge to try before it blames a kernel."""

from inspector.accuracy.judging.hypotheses import OtherStages
from inspector.accuracy.stages.inputs import input_hypotheses
from inspector.accuracy.stages.memory import changed_before_return, memory_hypotheses
from inspector.accuracy.stages.program import program_hypotheses, unset_state_hypotheses
from inspector.ir.trace import Trace


def other_stages(trace: Trace) -> OtherStages:
    """Our own traces have no compiled program to hold against the graph, and show nothing of the target's memory."""
    if trace.is_own:
        return OtherStages(program=unset_state_hypotheses, inputs=input_hypotheses)
    return OtherStages(program_hypotheses, input_hypotheses, memory_hypotheses, changed_before_return)

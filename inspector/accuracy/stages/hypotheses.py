"""Before a kernel is blamed for a wrong output, asks whether it was right for what it was really given."""

from collections.abc import Callable, Iterator

from inspector.accuracy.judging.output import JudgedOutput, OutputJudge
from inspector.accuracy.judging.subgraph import Subgraph
from inspector.accuracy.stages.inputs import input_hypotheses
from inspector.accuracy.stages.memory import memory_hypotheses
from inspector.accuracy.stages.program import program_hypotheses
from inspector.ir.finding import INPUT, Finding, Hypothesis
from inspector.ir.graph import Values
from inspector.numerics.metrics import measure

_UNEXPLAINED = 0.1  # the share of an error that a guess may leave, as for a kernel's causes


class Hypotheses:
    """Of one run. It has one set of inputs, so a hypothesis about them must hold for all that reads them."""

    def __init__(self, judge: OutputJudge, all_readers_accept: Callable[[Values], bool]) -> None:
        self._judge, self._all_readers_accept = judge, all_readers_accept
        self.misread: Hypothesis | None = None  # what the device had for inputs, if not the given ones

    def explain(self, wrong: JudgedOutput) -> tuple[JudgedOutput | None, Finding | None]:
        """The finding that accounts for the output, and the output judged in its light, if that can be done."""
        for hypothesis in self._candidates(wrong.subgraph):
            changed = wrong.subgraph.changed(hypothesis.values, hypothesis.node)
            if changed and not (hypothesis.is_guess and _leaves_much(wrong, changed)):
                retried = self._judge.judge(changed)
                if not retried.verdict.faulty and self._adopt(hypothesis):
                    return retried, hypothesis.finding
            if hypothesis.is_proven:
                return None, hypothesis.finding
        return wrong, None

    def _candidates(self, subgraph: Subgraph) -> Iterator[Hypothesis]:
        yield from program_hypotheses(subgraph)
        yield from [self.misread] if self.misread else input_hypotheses(subgraph)
        yield from memory_hypotheses(subgraph)

    def _adopt(self, hypothesis: Hypothesis) -> bool:
        if hypothesis.finding.stage != INPUT or hypothesis is self.misread:
            return True
        if self._all_readers_accept(hypothesis.values):
            self.misread = hypothesis
        return self.misread is not None


def _leaves_much(wrong: JudgedOutput, changed: Subgraph) -> bool:
    """Under a wide bound, a wrong guess could pass by taking a little off the error."""
    before, after = (measure(one.actual, one.expected).rel_l2 for one in (wrong.subgraph, changed))
    return after > _UNEXPLAINED * before > 0

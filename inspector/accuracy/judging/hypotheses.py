"""Before a kernel is blamed for a wrong output, asks whether it was right for what it was really given."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch

from inspector.accuracy.judging.output import JudgedOutput, OutputJudge
from inspector.accuracy.judging.subgraph import Subgraph
from inspector.ir.finding import INPUT, Finding, Hypothesis
from inspector.ir.graph import Values
from inspector.ir.trace import Trace
from inspector.numerics.magnitudes import errors_of, is_inexact
from inspector.numerics.metrics import measure

_FEWEST_INTEGERS = 3
_UNEXPLAINED = 0.1  # the share of an error that a guess may leave, as for a kernel's causes

Propose = Callable[[Subgraph], Iterable[Hypothesis]]  # for a wrong output


@dataclass(frozen=True)
class OtherStages:
    """What the stages around the kernels offer to explain a wrong output."""

    program: Propose = lambda subgraph: ()
    inputs: Propose = lambda subgraph: ()
    memory: Propose = lambda subgraph: ()
    # Given a value's name, its position among the outputs, and the tensors that were written and returned.
    changed_before_return: Callable[[Trace, str, int, torch.Tensor, torch.Tensor], Finding | None] = lambda *_: None


NO_STAGES = OtherStages()


class Hypotheses:
    """Of one run. It has one set of inputs, so a hypothesis about them must hold for all that reads them."""

    def __init__(self, stages: OtherStages, judge: OutputJudge, all_readers_accept: Callable[[Values], bool]) -> None:
        self.stages, self._judge, self._all_readers_accept = stages, judge, all_readers_accept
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
        yield from self.stages.program(subgraph)
        yield from [self.misread] if self.misread else self.stages.inputs(subgraph)
        yield from self.stages.memory(subgraph)

    def _adopt(self, hypothesis: Hypothesis) -> bool:
        if hypothesis.finding.stage != INPUT or hypothesis is self.misread:
            return True
        if self._all_readers_accept(hypothesis.values):
            self.misread = hypothesis
        return self.misread is not None


def _leaves_much(wrong: JudgedOutput, changed: Subgraph) -> bool:
    """A wrong guess could pass by taking a little off the error under a wide bound, by a NaN that is excused, or
    by chance on a few integers."""
    if not is_inexact(changed.actual) and changed.actual.numel() < _FEWEST_INTEGERS:
        return True
    if errors_of(changed.actual, changed.expected).isinf().any():
        return True
    before, after = (measure(one.actual, one.expected).rel_l2 for one in (wrong.subgraph, changed))
    return after > _UNEXPLAINED * before > 0

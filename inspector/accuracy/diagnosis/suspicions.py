"""Signs that the files do not belong together, which would make sound operators look faulty."""

from dataclasses import dataclass

from inspector.accuracy.diagnosis.causes import UNKNOWN
from inspector.accuracy.diagnosis.patterns import Cause
from inspector.accuracy.judging.judge import Check
from inspector.ir.trace import DELEGATE, Trace, ValueKey

_FAR = 0.1  # a relative error that no loss of precision explains
_UNRELATED = 0.5  # independent tensors of one size are 1.4 apart, and about 0.7 after a ReLU
_NEARLY_ALL = 0.75  # the rest are constants and masks, which are the same in every run
_FEWEST = 4  # instructions; fewer can well be faulty together


@dataclass(frozen=True)
class Suspicion:
    text: str
    voids_run: bool = False


def suspect(trace: Trace, checks: dict[ValueKey, Check], causes: dict[ValueKey, Cause]) -> Suspicion | None:
    graph = trace.graph
    telling = {key for key, check in checks.items() if check.faulty is not None and not check.should_be_zero}
    unexplained = {key for key, cause in causes.items() if cause.name == UNKNOWN}
    far = {key for key in telling if checks[key].faulty and not checks[key].introduced <= _FAR}
    instructions = {trace.observed[key].instruction for key in far}
    if len(instructions) >= _FEWEST and len(far) >= _NEARLY_ALL * len(telling):
        return Suspicion(
            "Nearly every operator disagrees with its own logged inputs, so none is blamed. The debug buffer is "
            "most likely from another run or model: copy it again together with its dump.",
            voids_run=True,
        )
    weighted = {key for key in telling if (checks[key].reads & graph.weights) - graph.state.keys()}
    modules = {node.origin.module for key in weighted & far if (node := trace.observed[key].node)}
    if len(modules) >= _FEWEST and len(weighted & far) >= _NEARLY_ALL * len(weighted):
        return Suspicion("Most operators that read weights disagree. The record may be of another checkpoint.")
    first = {key for key in telling if not checks[key].reads.isdisjoint(graph.inputs)}
    fed_from_log = all(trace.observed[key].kind == DELEGATE for key in first)
    if first and not fed_from_log and all(key in unexplained and checks[key].introduced > _UNRELATED for key in first):
        return Suspicion(
            "Every operator that reads the model's inputs is far off. Before blaming those, check that the inputs "
            "and the debug buffer are from this very run."
        )
    return None

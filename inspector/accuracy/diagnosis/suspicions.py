"""Signs that the files do not belong together, which would make sound operators look faulty."""

from dataclasses import dataclass

from inspector.accuracy.diagnosis.causes import UNKNOWN
from inspector.accuracy.diagnosis.patterns import Cause
from inspector.accuracy.judging.check import Check
from inspector.ir.trace import DELEGATE, Trace, ValueKey

_FAR = 0.1  # a relative error that no loss of precision explains
_UNRELATED = 0.5  # independent tensors of one size are 1.4 apart, and about 0.7 after a ReLU
_NEARLY_ALL = 0.75  # the rest are constants and masks, which are the same in every run
_LIKE_ANOTHER_OPERAND = (UNKNOWN, "wrong offset", "wrong scale")  # how an add or a mul of other values looks
_FEWEST = 4  # instructions; fewer can well be faulty together


@dataclass(frozen=True)
class Suspicion:
    text: str
    voids_run: bool = False


def suspect(trace: Trace, checks: dict[ValueKey, Check], causes: dict[ValueKey, Cause]) -> Suspicion | None:
    if trace.is_own:
        return None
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
    # A little more training moves every matrix by a little, and may leave a frozen norm as it was.
    products = {key for key in weighted if any(node.info.is_product for node in trace.observed[key].nodes)}
    for readers, wrong, fewest in ((weighted, far, _FEWEST), (products, unexplained, _FEWEST - 1)):
        modules = {node.origin.module for key in readers & wrong if (node := trace.observed[key].node)}
        if len(modules) >= fewest and len(readers & wrong) >= _NEARLY_ALL * len(readers):
            return Suspicion("Most operators that read weights disagree. The record may be of another checkpoint.")
    # A delegate logs its arguments, and the stage of the inputs compares those.
    kernels = {key for key in telling if trace.observed[key].kind != DELEGATE}
    unrelated = {key for key in unexplained & far if not checks[key].introduced <= _UNRELATED}
    stale = [
        name
        for name in graph.inputs
        if (readers := {key for key in telling if name in checks[key].reads}) & kernels
        and readers <= unrelated | {key for key in far - weighted if causes[key].name in _LIKE_ANOTHER_OPERAND}
    ]
    if stale:
        return Suspicion(
            f"Every operator that reads {' or '.join(stale)} is far off. Before blaming those, check that the inputs "
            "and the debug buffer are from this very run."
        )
    return None

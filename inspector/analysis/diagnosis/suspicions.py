"""Signs that the files do not belong together, which would make sound operators look faulty."""

from dataclasses import dataclass

from inspector.analysis.evidence import Evidence, Key
from inspector.analysis.judging.judge import Judgement

_FAR = 0.1  # a relative error that no loss of precision explains
_UNRELATED = 0.5
_NEARLY_ALL = 0.75
_FEWEST = 4  # instructions; fewer can well be faulty together


@dataclass(frozen=True)
class Suspicion:
    text: str
    voids_run: bool = False


def suspect(evidence: Evidence, judgement: Judgement, telling: set[Key], unexplained: set[Key]) -> Suspicion | None:
    """`telling` outputs are those whose reference is not all zeros; `unexplained` faults have no known cause."""
    rulings, graph = judgement.rulings, evidence.graph
    far = {key for key in telling if rulings[key].faulty and not rulings[key].introduced <= _FAR}
    if len({evidence.logged[key].step.instruction for key in far}) >= _FEWEST and len(far) >= _NEARLY_ALL * len(
        telling
    ):
        return Suspicion(
            "Nearly every operator disagrees with its own logged inputs, so none is blamed. The debug buffer is "
            "most likely from another run or model: copy it again together with its dump.",
            voids_run=True,
        )
    weighted = {key for key in telling if (rulings[key].reads & graph.weights) - graph.state.keys()}
    modules = {node.origin.module for key in weighted & far if (node := evidence.logged[key].node)}
    if len(modules) >= _FEWEST and len(weighted & far) >= _NEARLY_ALL * len(weighted):
        return Suspicion("Most operators that read weights disagree. The record may be of another checkpoint.")
    first = {key for key in telling if not rulings[key].reads.isdisjoint(graph.inputs)}
    fed_from_log = all(evidence.logged[key].is_delegate for key in first)
    if first and not fed_from_log and all(key in unexplained and rulings[key].introduced > _UNRELATED for key in first):
        return Suspicion(
            "Every operator that reads the model's inputs is far off. Before blaming those, check that the inputs "
            "and the debug buffer are from this very run."
        )
    return None

"""The error table of one run."""

from typing import Any

import pandas as pd

from inspector.analysis.errors import Comparer, as_table
from inspector.analysis.evidence import Evidence
from inspector.analysis.inner_tensors import InnerTensors
from inspector.analysis.judging.judge import Judgement
from inspector.analysis.reference import Reference


def error_table(evidence: Evidence, judgement: Judgement, reference: Reference) -> pd.DataFrame:
    comparer, inner = Comparer(evidence), InnerTensors(evidence)

    def observe(name: str, iteration: int, expected: Any) -> None:
        comparer.observe(name, iteration, expected)
        inner.observe(name, iteration, expected)

    reference.replay(evidence, observe)
    turns = {(step.instruction, step.iteration): turn for turn, step in enumerate(evidence.steps)}
    rows = inner.rows() + [comparer.row(slot, judgement) for slot in evidence.slots]
    return as_table(sorted(rows, key=lambda row: turns[row["instruction"], row["iteration"]]))

"""The operators of one run, for the report's chart, its table and its close-up."""

from typing import Any

import pandas as pd

from inspector.analysis.closeup import Contrast
from inspector.analysis.errors import COMPARED
from inspector.analysis.evidence import Evidence, Key
from inspector.analysis.judging.judge import Judge
from inspector.analysis.judging.scene import Scene
from inspector.analysis.judging.verdict import Verdict
from inspector.analysis.neighbours import sources
from inspector.views.html.portraits import portrait
from inspector.views.html.tables import plotted, table_columns

MOST_PORTRAITS = 250


def operators(errors: pd.DataFrame, evidence: Evidence, judge: Judge) -> dict[str, Any]:
    """`errors` is the run's error table. Everything else here refers to its rows by position."""
    rows = _rows(errors, evidence)
    ranked = _gravest_first(errors)
    return {
        "run": evidence.run.number,
        "first": ranked[0],
        "table": table_columns(_table(errors)),
        **{name: plotted(errors[name]) for name in ("introduced", "allowed", "rel_l2")},
        "faulty": errors["faulty"].fillna(False).astype(int).tolist(),
        "nonfinite": errors["nonfinite"].fillna(0).tolist(),
        "sources": {
            rows[key]: [rows[read] if isinstance(read, tuple) else read for read in reads]
            for key, reads in sources(evidence).items()
        },
        "portraits": _portraits(set(ranked[:MOST_PORTRAITS]), evidence, judge, rows),
    }


def _rows(errors: pd.DataFrame, evidence: Evidence) -> dict[Key, int]:
    """An instruction's rows are in the order of its slots, after those of any tensors from inside a delegate."""
    own = errors.index[errors["kind"] != "backend"]
    return {key: row for row, slot in zip(own.tolist(), evidence.slots, strict=True) if (key := evidence.key(slot))}


def _table(errors: pd.DataFrame) -> pd.DataFrame:
    verdict = errors["faulty"].map({True: "faulty", False: "sound"}).astype(object)
    verdict = verdict.fillna(errors["status"].mask(errors["status"] == COMPARED, "not judged"))
    names = ["instruction", "op", "output", "iteration", "module", "source", "introduced", "allowed", "rel_l2"]
    names += ["snr_db", "max_abs", "nonfinite", "shape", "node", "backend"]
    idle = [name for name in ("output", "iteration", "nonfinite") if not errors[name].fillna(0).any()]
    table = errors[names].drop(columns=idle + ["backend"] * (errors["backend"].nunique() < 2))
    table.insert(1, "verdict", verdict)
    return table.rename(columns={"instruction": "instr", "iteration": "pass", "rel_l2": "accumulated"})


def _gravest_first(errors: pd.DataFrame) -> list[int]:
    """The faulty rows, then the first with a NaN or Inf, then those that come nearest to what is allowed."""
    has_nonfinite = errors["nonfinite"].fillna(0) > 0
    gravity = pd.DataFrame(
        {
            "faulty": errors["faulty"].fillna(False),
            "starts": has_nonfinite & (has_nonfinite.cumsum() == 1),
            "nearness": errors["introduced"] / errors["allowed"],
        }
    )
    return gravity.sort_values(["faulty", "starts", "nearness"], ascending=False).index.tolist()


def _portraits(chosen: set[int], evidence: Evidence, judge: Judge, rows: dict[Key, int]) -> dict[int, Any]:
    portraits = {}

    def watch(scene: Scene, verdict: Verdict) -> None:
        if (row := rows[scene.value, scene.slot.step.iteration]) in chosen:
            portraits[row] = portrait(Contrast.judged(scene, verdict))

    judge.judge(evidence, watch)
    return portraits

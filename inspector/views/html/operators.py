"""The operators of one run, for the report's chart, its table and its close-up."""

from typing import Any

import pandas as pd

from inspector.analysis.closeup import contrasts
from inspector.analysis.evidence import Evidence
from inspector.analysis.judging.judge import Judge
from inspector.analysis.neighbours import sources
from inspector.numerics.names import COMPARED
from inspector.views.html.portraits import portrait
from inspector.views.html.tables import plotted, table_columns

MOST_PORTRAITS = 250


def operators(errors: pd.DataFrame, evidence: Evidence, judge: Judge) -> dict[str, Any] | None:
    """`errors` is the run's error table. Everything in the result refers to the rows of its table by position."""
    # An instruction's rows are in the order of its slots, after those of any tensors from inside a delegate.
    keys = pd.Series(map(evidence.key, evidence.slots), errors.index[errors["kind"] != "backend"], dtype=object)
    is_empty = errors["shape"].map(lambda shape: isinstance(shape, tuple) and 0 in shape)
    errors = errors.assign(key=keys)[~is_empty].reset_index(drop=True)
    if errors.empty:
        return None
    rows = {key: row for row, key in enumerate(errors["key"]) if isinstance(key, tuple)}
    ranked = _gravest_first(errors)
    portraits = contrasts(evidence, judge, set(errors["key"][ranked[:MOST_PORTRAITS]].dropna()), portrait)
    return {
        "run": evidence.run.number,
        "method": evidence.plan.method.name,
        "empty": int(is_empty.sum()),
        "first": ranked[0],
        "table": table_columns(_table(errors)),
        **{name: plotted(errors[name]) for name in ("introduced", "allowed", "rel_l2")},
        **{name: errors[name].astype(float).fillna(0).astype(int).tolist() for name in ("faulty", "nonfinite")},
        "sources": {
            rows[key]: [rows.get(read, read[0]) if isinstance(read, tuple) else read for read in reads]
            for key, reads in sources(evidence).items()
            if key in rows
        },
        "portraits": {rows[key]: drawn for key, drawn in portraits.items()},
    }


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

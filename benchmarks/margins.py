"""How close sound outputs come to their bounds, on the real captures in tests/data. 1 is the bound."""

import json
import warnings

import pandas as pd
from cases import ROOT

from inspector.accuracy.judging.simulator import requantizers
from inspector.dump import session_of
from inspector.numerics.magnitudes import errors_of


def sound_captures():
    for path in sorted(ROOT.glob("tests/data/*/*/truth.json")):
        truth, folder = json.loads(path.read_text()), path.parent
        is_sound = truth.get("verdict", "healthy") == "healthy" and truth.get("outputs", "agree") == "agree"
        is_sound = is_sound and not truth.get("culprits") and not truth.get("culprit")
        if is_sound and (folder / "debug.bin").exists() and (folder / "model.etrecord").exists():
            yield folder


def margins(folder):
    session, rows = session_of(folder), []

    def measure(check, output):
        subgraph = output.subgraph
        if check.introduced > 0 and 0 < check.allowed < float("inf"):
            shares = errors_of(subgraph.actual, subgraph.expected) / output.verdict.limit()
            arithmetic = check.narrow_type or subgraph.actual.dtype
            row = {
                "arithmetic": "static int8" if requantizers(subgraph) else str(arithmetic).removeprefix("torch."),
                "kind": subgraph.observation.kind,
                "introduced": check.introduced,
                "whole": check.introduced / check.allowed,
                "element": float(shares.nan_to_num(0, 0, 0).max()),
            }
            rows.append(row)

    for run in session.recording.runs:
        if run.has_values:
            session.results().judge(run.number, measure)
    return rows


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    rows = pd.DataFrame([row for folder in sound_captures() for row in margins(folder)])
    table = rows.groupby(["arithmetic", "kind"]).agg(
        outputs=("whole", "size"),
        introduced=("introduced", "max"),
        median=("whole", "median"),
        largest=("whole", "max"),
        element=("element", "max"),
    )
    print(table.reset_index().to_markdown(index=False, floatfmt=".2g"))

"""Lines up profiles by operator type, for tables that have no runs, such as Ascend's."""

import numpy as np
import pandas as pd

from inspector.analysis.diffing.aligning import ADDED, BOTH, REMOVED
from inspector.analysis.diffing.changes import Changes, Gatherer, Limits
from inspector.analysis.diffing.latency import TOO_FEW


def changes_in_totals(baseline: pd.DataFrame, candidate: pd.DataFrame, limits: Limits) -> Changes:
    """Each is a profile by op. Operators are compared by the mean of one call, as the runs may differ in number."""
    old, new = (_by_type(profile) for profile in (baseline, candidate))
    table = pd.concat([old.add_suffix("_old"), new.add_suffix("_new")], axis=1)
    in_old, in_new = table.index.isin(old.index), table.index.isin(new.index)
    operators = pd.DataFrame(
        {
            "op": table.index,
            "presence": np.select([in_old & in_new, in_new], [BOTH, ADDED], REMOVED),
            "baseline_backend": table["backend_old"],
            "candidate_backend": table["backend_new"],
            "moved": in_old & in_new & (table["backend_old"] != table["backend_new"]),
            "baseline": table["mean_old"],
            "candidate": table["mean_new"],
        }
    )
    totals = {"baseline": [old["self_time"].sum(skipna=False)], "candidate": [new["self_time"].sum(skipna=False)]}
    gatherer = Gatherer(limits, "operator type")
    gatherer.notes["The times are totals over all that was profiled, and for an operator the mean of a call."] = None
    for name, frame in (("operators", operators), ("latency", pd.DataFrame(totals))):
        change = frame["candidate"] / frame["baseline"] - 1
        gatherer.frames[name].append(frame.assign(unit=candidate["unit"].iloc[0], change=change, status=TOO_FEW))
    return gatherer.changes()


def _by_type(profile: pd.DataFrame) -> pd.DataFrame:
    groups = profile.astype({"count": float}).groupby("op", sort=False)
    table = groups[["self_time", "count"]].sum().where(groups[["self_time", "count"]].count().eq(groups.size(), axis=0))
    cores = groups["backend"].agg(lambda names: ", ".join(sorted(set(names.dropna()))))
    return table.assign(mean=table["self_time"] / table["count"], backend=cores)

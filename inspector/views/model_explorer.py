"""Node data for Model Explorer: one number a node, in a graph named after its method."""

import json

import numpy as np
import pandas as pd

from inspector.exceptions import InspectorError, warn
from inspector.numerics.names import LIKENESSES


def node_data(frame: pd.DataFrame, column: str) -> str:
    """A node with several rows gets the worst. The format has no NaN or Inf."""
    numeric = [str(name) for name in frame if pd.api.types.is_numeric_dtype(frame[name])]
    if column not in numeric:
        raise InspectorError(f"the table has no numeric column {column!r}; choose from {', '.join(numeric)}")
    values = frame[column].astype("Float64").to_numpy(np.float64, na_value=np.nan)
    usable = frame["node"].notna() & np.isfinite(values)
    if not usable.any():
        raise InspectorError(f"no node has a finite {column}; give the record, or choose another column")
    if left := int((~usable).sum()):
        warn(f"{left} rows have no node or no finite {column}, and are left out")
    colours = ["#D55E00", "#FFFFFF"] if column in LIKENESSES else ["#FFFFFF", "#D55E00"]
    graphs = {}
    for method, rows in frame.assign(value=values)[usable].groupby("method"):
        worst = rows.groupby("node")["value"].agg("min" if column in LIKENESSES else "max")
        graphs[str(method)] = {
            "name": column,
            "results": {node: {"value": value} for node, value in worst.items()},
            "gradient": [{"stop": stop, "bgColor": colour} for stop, colour in enumerate(colours)],
        }
    return json.dumps(graphs, indent=1)

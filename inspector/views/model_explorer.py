"""Node data for Model Explorer: one number a node, in a graph named after its method."""

import json

import numpy as np
import pandas as pd

from inspector.exceptions import InspectorError, warn
from inspector.numerics.names import LIKENESSES
from inspector.views.exports import numeric_column
from inspector.views.palette import VERMILION


def node_data(frame: pd.DataFrame, column: str) -> str:
    """A node with several rows gets the worst. The format has no NaN or Inf."""
    if not {"method", "node"} <= set(frame):
        raise InspectorError("the table has no nodes; choose profile, errors, nodes or quantization")
    values = numeric_column(frame, column)
    usable = frame["node"].notna() & np.isfinite(values)
    if not usable.any():
        raise InspectorError(f"no node has a finite {column}; give the record, or choose another column")
    if left := int((~usable).sum()):
        warn(f"{left} rows have no node or no finite {column}, and are left out")
    colours = [VERMILION, "#FFFFFF"] if column in LIKENESSES else ["#FFFFFF", VERMILION]
    graphs = {}
    for method, rows in frame.assign(value=values)[usable].groupby("method"):
        worst = rows.groupby("node")["value"].agg("min" if column in LIKENESSES else "max")
        graphs[str(method)] = {
            "name": column,
            "results": {node: {"value": value} for node, value in worst.items()},
            "gradient": [{"stop": stop, "bgColor": colour} for stop, colour in enumerate(colours)],
        }
    return json.dumps(graphs, indent=1)

"""Plots of what quantization costs."""

import numpy as np
import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from inspector.exceptions import InspectorError
from inspector.numerics.names import FLOAT16_MAX
from inspector.quantization.qparams import QParams
from inspector.quantization.quantizers import WEIGHT
from inspector.quantization.table import grouped
from inspector.render import palette
from inspector.render.figures import style
from inspector.render.text import byte_size, counted, module_name, number


def layer_impacts(frame: pd.DataFrame) -> pd.DataFrame:
    """A row for each layer, worst first, with the impact of its weights and of its activations."""
    if not {"layer", "kind", "twin_of"} <= set(frame) or frame.empty:
        raise InspectorError("this plots the table of quantizers; give it quantization(), ungrouped")
    several = frame["method"].nunique() > 1
    is_whole = frame["granularity"].isna() & frame["impact"].notna()
    frame = frame.assign(
        layer=frame["method"] + ": " + frame["layer"] if several else frame["layer"],
        kind=np.select([is_whole, frame["kind"] == WEIGHT], ["whole layer", "weights"], "activations"),
    )
    order = grouped(frame, "layer").sort_values("impact", ascending=False)["layer"]
    return grouped(frame, ["layer", "kind"]).pivot(index="layer", columns="kind", values="impact").loc[order]


def impact_by_layer(frame: pd.DataFrame, top: int, ax: Axes | None) -> Figure:
    layers = layer_impacts(frame)
    parts = layers.head(top)
    figure, ax = style.axes_for(ax, 9, 1.4 + 0.3 * len(parts))
    rows = np.arange(len(parts))
    for (kind, colour), shift in zip(palette.QUANTIZED.values(), (-0.2, 0.2, 0), strict=True):
        if kind in parts and parts[kind].notna().any():
            ax.barh(rows + shift, parts[kind], 0.38, color=colour, label=kind)
    ax.set_yticks(rows, [style.label(layer) for layer in parts.index], fontsize=8)
    ax.tick_params(axis="y", length=0)
    ax.set(ylim=(len(parts) - 0.4, -0.6), xlabel="relative L2 error in the outputs, with all else in float")
    shown = f"the worst {len(parts)} of {len(layers)} layers" if len(parts) < len(layers) else "every layer"
    ax.set_title(f"What quantizing a layer costs: {shown}", loc="left", fontsize=10)
    ax.grid(axis="x", **style.GRID)
    ax.legend(loc="lower right", frameon=False)
    return figure


def histogram_against_range(tensor: torch.Tensor, qparams: QParams, title: str, ax: Axes | None) -> Figure:
    """In the tensor's own units if it has one scale, else in steps, which put all its scales on one axis."""
    figure, ax = style.axes_for(ax, 8, 4)
    levels = qparams.levels(tensor[None])[0].flatten()
    levels = levels[levels.isfinite()]
    outside = ((levels.round() < qparams.lowest) | (levels.round() > qparams.highest)).numpy()
    values, ends = levels.numpy(), np.array([qparams.lowest, qparams.highest], np.float64)
    if qparams.scale.numel() == 1:
        values, ends = ((side - qparams.zero_point.item()) * qparams.scale.item() for side in (values, ends))
    edges = np.linspace(values.min(initial=ends[0]), values.max(initial=ends[1]), 121).tolist()
    ax.axvspan(*ends, color=palette.GREY, alpha=0.2, linewidth=0, zorder=0, label=f"the range of {qparams.bits} bits")
    labels = ["within it", f"clipped: {outside.mean():.1%}"]
    ax.hist(
        [values[~outside], values[outside]], edges, stacked=True, color=[palette.BLUE, palette.VERMILION], label=labels
    )
    ax.set(
        yscale="log",
        ylabel="elements",
        xlabel="value" if qparams.scale.numel() == 1 else f"steps, scaled by {qparams.granularity}",
    )
    ax.set_ylim(bottom=0.5)
    ax.set_title(style.label(title, 80), loc="left", fontsize=10, pad=22)
    ax.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3, frameon=False, fontsize=8, borderaxespad=0.2)
    return figure


def changes_figure(changes: pd.DataFrame, ax: Axes | None) -> Figure:
    if not {"change", "output_error", "error_now", "added_bytes"} <= set(changes) or changes.empty:
        raise InspectorError(
            "this plots changes to a recipe; give it a table from suggest_quantization() that has rows"
        )
    figure, ax = style.axes_for(ax, 9, 1.4 + 0.4 * len(changes))
    rows = np.arange(len(changes))
    ax.barh(rows, changes["error_now"], 0.7, color=palette.GREY, alpha=0.3, label="now")
    bars = ax.barh(rows, changes["output_error"], 0.7, color=palette.BLUE, label="with the change")
    texts = [
        f"{number(error)}, +{byte_size(added)}"
        for error, added in zip(changes["output_error"], changes["added_bytes"], strict=True)
    ]
    ax.bar_label(bars, texts, padding=4, fontsize=8)
    names = changes["change"] + " (" + changes["layers"].map(lambda layers: counted(len(layers), "layer")) + ")"
    names = changes["method"] + ": " + names if changes["method"].nunique() > 1 else names
    ax.set_yticks(rows, [style.label(name) for name in names], fontsize=9)
    ax.set(
        ylim=(len(rows) - 0.4, -0.6),
        xlim=(0, changes["error_now"].max() * 1.2),
        xlabel="relative L2 error in the outputs",
    )
    ax.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, frameon=False, fontsize=8)
    return figure


def headroom_figure(headroom: pd.DataFrame, top: int, ax: Axes | None) -> Figure:
    if not {"module", "largest", "headroom"} <= set(headroom):
        raise InspectorError("this plots each layer's largest value; give it the table from headroom()")
    layers = headroom[headroom["largest"] > 0].head(top)
    figure, ax = style.axes_for(ax, 9, 1.4 + 0.26 * len(layers))
    colours = np.where(layers["headroom"] < 1, palette.VERMILION, palette.BLUE).tolist()
    bars = ax.barh(range(len(layers)), layers["largest"], 0.75, color=colours, log=True)
    ax.bar_label(bars, [number(size) for size in layers["largest"]], padding=3, fontsize=8)
    ax.axvline(FLOAT16_MAX, color=palette.VERMILION, linestyle=":", label="float16's largest, 65,504")
    ax.set_yticks(range(len(layers)), [style.label(module_name(name)) for name in layers["module"]], fontsize=8)
    ax.set(ylim=(len(layers) - 0.4, -0.6), xlabel="largest magnitude")
    ax.set_xlim(min([1, *layers["largest"] / 2]), 4 * max([FLOAT16_MAX, *layers["largest"]]))
    ax.legend(loc="lower left", bbox_to_anchor=(0, 1), frameon=False, fontsize=8)
    return figure

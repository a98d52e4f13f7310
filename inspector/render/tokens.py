"""A language model's runs in words, and their errors as a grid of tokens and layers."""

from typing import Any

import pandas as pd

from inspector.numerics.names import COMPARED
from inspector.profiling.phases import DECODE, PREFILL
from inspector.render.text import Card, Entry, counted, module_name, number
from inspector.tokens.generation import Generation

LOGITS = "(logits)"
_MOST_LAYERS = 48
_ROUNDING = 1e-5  # a layer that adds no more is not worth naming
_REFERENCES = {"replay": "the reference", "float": "the float model"}


def tokens_card(found: Generation) -> Card:
    runs = found.runs
    speeds = [
        (phase, _speed(runs[runs["phase"] == phase])) for phase in (PREFILL, DECODE) if phase in set(runs["phase"])
    ]
    others = runs["status"][runs["status"] != COMPARED].value_counts()
    notes = [f"{counted(count, 'run')} not compared in full: {status}." for status, count in others.items()]
    if len(found.layers):
        notes.append("tensors were logged, which inflates the timings; capture without them for the speed.")
    return Card(None, _headline(found), [Entry("", speeds)], [("Each run", _columns(runs))], notes)


def _headline(found: Generation) -> str:
    runs, first, reference = found.runs, found.first_difference, _REFERENCES[found.reference]
    agrees = runs["top1_agrees"].dropna()
    if agrees.empty:
        return f"No token could be compared with {reference}."
    largest = f" The largest KL divergence is {number(runs['kl'].max())}." if runs["kl"].notna().any() else ""
    if first is None:
        return f"The device chooses the same token as {reference} in each of {counted(len(agrees), 'run')}.{largest}"
    place = first["position"] + first["tokens"]
    where = f"that of run {first['run']}" + ("" if pd.isna(place) else f", for position {place}")
    chosen = "has NaN or Inf" if pd.isna(first["device_token"]) else f"chooses {first['device_token']}"
    layer = (
        f" The layer that adds most error there is {module_name(first['worst_layer'])}."
        if isinstance(first["worst_layer"], str)
        else ""
    )
    return (
        f"The first token that differs is {where}: the device {chosen}, and {reference} {first['reference_token']}."
        f"{layer} In all, {(~agrees).sum():,} of {counted(len(agrees), 'token')} differ.{largest}"
    )


def _speed(runs: pd.DataFrame) -> str:
    count, time, rate = runs["tokens"].sum(skipna=False), runs["duration"].median(), runs["tokens_per_s"].median()
    text = counted(len(runs), "run") + (
        "" if pd.isna(count) or count == len(runs) else f" of {counted(count, 'token')}"
    )
    text += f", {'median ' if len(runs) > 1 else ''}{number(time)} {runs['unit'].iloc[0]}"
    return text if pd.isna(rate) else f"{text}, {number(rate)} tokens a second"


def _columns(runs: pd.DataFrame) -> pd.DataFrame:
    names = {"duration": runs["unit"].iloc[0], "tokens_per_s": "tokens/s", "position": "at", "tokens": "n"}
    names |= {"device_token": "token", "reference_token": "expected", "worst_layer": "layer"}
    shown = runs[["run", "phase", "position", "tokens", "duration", "tokens_per_s", "rel_l2", "kl"]].assign(
        device_token=runs["device_token"],
        reference_token=runs["reference_token"].mask(runs["top1_agrees"].fillna(False)),
        worst_layer=runs["worst_layer"].map(module_name).where(runs["worst_layer_error"] > _ROUNDING),
    )
    return shown.dropna(axis=1, how="all").rename(columns=names)


def error_grid(found: Generation) -> pd.DataFrame:
    """A column for each run and a row for each layer, at the greatest depth that leaves few enough; last, the logits.

    A module that holds others has the error of the last of them.
    """
    layers, runs = found.layers, found.runs
    paths = {module: module.split(".") for module in layers["module"].unique()}
    names: dict[Any, str] = {}
    for depth in range(max(map(len, paths.values()), default=0), 0, -1):
        names = {module: ".".join(path[:depth]) for module, path in paths.items()}
        if len(set(names.values())) <= _MOST_LAYERS:
            break
    rows = layers.assign(module=layers["module"].map(names)).drop_duplicates(["run", "module"], keep="last")
    grid = rows.pivot(index="module", columns="run", values="rel_l2").reindex(
        rows["module"].unique(), columns=runs["run"]
    )
    return pd.concat([grid, runs.set_index("run")["rel_l2"].to_frame(LOGITS).T])


def colour_range(grid: pd.DataFrame) -> tuple[float, float]:
    """Rounding must look pale, however small the largest error is."""
    high = max(float(grid.where(grid < float("inf")).max().max()), 0.01)
    return max(min(float(grid.where(grid > 0).min().min()), high / 10), high / 1e4) if (grid > 0).any(
        axis=None
    ) else 1e-6, high

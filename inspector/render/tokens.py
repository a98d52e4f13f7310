"""A language model's runs in words, and their errors as a grid of tokens and layers."""

from typing import Any

import pandas as pd

from inspector.numerics.names import COMPARED
from inspector.profiling.phases import DECODE, PREFILL
from inspector.render import frames
from inspector.render.text import Card, Entry, counted, module_name, number, shortened
from inspector.tokens.generation import FAULT, NEAR_TIE, UNFINISHED, Generation

LOGITS = "(logits)"
_MOST_LAYERS, _MOST_CRASHES, _MOST_TEXTS, _LONGEST_TEXT = 48, 8, 3, 400
REFERENCES = {"replay": "the reference", "float": "the float model", "generate": "generate()"}


def tokens_card(found: Generation, with_tokens: bool = True) -> Card:
    """The tokens are the model's text and its next inputs, so a page to be shared is made without them."""
    runs = found.runs
    finished = runs[runs["status"] != UNFINISHED]
    phases = [phase for phase in (PREFILL, DECODE) if phase in set(finished["phase"])]
    speeds = [(phase, _speed(finished[finished["phase"] == phase])) for phase in phases]
    others = finished["status"][finished["status"] != COMPARED].value_counts()
    notes = [f"{counted(count, 'run')} not compared in full: {status}." for status, count in others.items()]
    if found.is_slowed_by_logging:
        notes.append("tensors were logged, which inflates the timings; capture without them for the speed.")
    headline = ". ".join([*failure_texts(found), _headline(found, with_tokens)])
    entries = [*map(Entry, _texts(found)), Entry("", speeds)]
    return Card(None, headline, entries, [("Each run", _columns(runs, with_tokens))], notes)


def tokens_table(found: Generation) -> pd.DataFrame:
    headline = ". ".join([*failure_texts(found), _headline(found, with_tokens=True)])
    return frames.shown(found.runs.copy(), frames.TOKENS, (headline, *_texts(found)))


def _texts(found: Generation) -> list[str]:
    """The whole text if both sides write it, and else the text up to where they part. They are quoted as in Python."""
    if not found.texts:
        return []
    if found.differing.empty:
        ends = found.runs[found.runs["run"].isin(list(found.texts)) & found.runs["top1_agrees"].fillna(False)]
        texts = (found.texts[row["run"]] + row["reference_text"] for row in ends.head(_MOST_TEXTS).to_dict("records"))
        return [f"Both write {_quoted(text)}." for text in texts]
    first = found.differing.iloc[0]
    if first["run"] not in found.texts:
        return []
    device = "has no token" if first["device_text"] is None else f"writes {first['device_text']!r}"
    reference = f"{REFERENCES[found.reference]} writes {first['reference_text']!r}"
    return [f"After {_quoted(found.texts[first['run']])}, {reference}, and the device {device}."]


def _quoted(text: str) -> str:
    return repr(shortened(text, _LONGEST_TEXT, keep_end=True))


def failure_texts(found: Generation) -> list[str]:
    crashed = found.unfinished
    if not crashed:
        return found.unstarted
    numbers = ", ".join(map(str, crashed[:_MOST_CRASHES])) + (", …" if len(crashed) > _MOST_CRASHES else "")
    which = f"run {numbers}" if len(crashed) == 1 else f"runs {numbers}"
    crashes = f"{len(crashed):,} of {counted(len(found.runs), 'run')} did not finish ({which}); diagnose says why"
    return [crashes, *found.unstarted]


def _headline(found: Generation, with_tokens: bool) -> str:
    runs, reference = found.runs, REFERENCES[found.reference]
    agrees = runs["top1_agrees"].dropna()
    if agrees.empty:
        return f"No token could be compared with {reference}."
    largest = f" The largest KL divergence is {number(runs['kl'].max())}." if runs["kl"].notna().any() else ""
    if found.differing.empty:
        where = f"each of {counted(len(agrees), 'run')}"
        if len(agrees) < len(runs):
            where = f"the {counted(len(agrees), 'run')} that could be compared"
        return f"The device chooses the same token as {reference} in {where}.{largest}"
    first = found.differing.iloc[0]
    place = first["position"] + first["tokens"]
    where = f"that of run {first['run']}" + ("" if pd.isna(place) else f", for position {place}")
    chosen = "has NaN or Inf" if pd.isna(first["device_token"]) else f"chooses token {first['device_token']}"
    choices = f": the device {chosen}, and {reference} {first['reference_token']}" if with_tokens else ""
    layer = (
        f" The layer that adds most error there is {module_name(first['worst_layer'])}."
        if isinstance(first["worst_layer"], str)
        else ""
    )
    ties, faults = ((runs["difference"] == kind).sum() for kind in (NEAR_TIE, FAULT))
    kinds = (
        f": {counted(ties, 'near tie')} and {counted(faults, 'fault')}" if ties + faults == len(found.differing) else ""
    )
    return (
        f"The first token that differs is {where}{choices}.{_kind(first)}"
        f"{layer} In all, the tokens differ in {(~agrees).sum():,} of {counted(len(agrees), 'run')}{kinds}.{largest}"
    )


def _kind(row: "pd.Series[Any]") -> str:
    if pd.isna(row["difference"]):
        return ""
    return f" That is a {row['difference']}, at a margin of {number(row['margin'])} between the two best logits."


def _speed(runs: pd.DataFrame) -> str:
    count, time, rate = runs["tokens"].sum(skipna=False), runs["duration"].median(), runs["tokens_per_s"].median()
    text = counted(len(runs), "run") + (
        "" if pd.isna(count) or count == len(runs) else f" of {counted(count, 'token')}"
    )
    text += f", {'median ' if len(runs) > 1 else ''}{number(time)} {runs['unit'].iloc[0]}"
    return text if pd.isna(rate) else f"{text}, {number(rate)} tokens a second"


def _columns(runs: pd.DataFrame, with_tokens: bool) -> pd.DataFrame:
    names = {"duration": runs["unit"].iloc[0], "position": "at", "tokens": "n"}
    names |= {"device_token": "token", "reference_token": "expected", "worst_layer": "layer"}
    device, reference = (
        runs[f"{side}_text"].map(repr, na_action="ignore") if f"{side}_text" in runs else runs[f"{side}_token"]
        for side in ("device", "reference")
    )
    shown = runs[["run", "phase", "position", "tokens", "duration", "rel_l2", "kl", "margin"]].assign(
        device_token=device,
        reference_token=reference.mask(runs["top1_agrees"].fillna(False)),
        difference=runs["difference"],
        worst_layer=runs["worst_layer"].map(module_name, na_action="ignore"),
    )
    if not with_tokens:
        shown = shown.drop(columns=["device_token", "reference_token"]).assign(agrees=runs["top1_agrees"])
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

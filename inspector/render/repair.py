"""What a repair did, in words."""

import math
from dataclasses import dataclass
from typing import Any

import pandas as pd

from inspector.render.text import SNIPPET, Card, Entry, byte_size, card_text, counted, layer_list, module_name, number

REPAIRED, IMPROVED, NOT_REPAIRED, NOTHING_TO_REPAIR = "repaired", "improved", "not repaired", "nothing to repair"


@dataclass(frozen=True)
class Outcome:
    verdict: str
    trials: pd.DataFrame  # the first is the model as it is
    code: str
    measure: str  # its name
    goal: float
    higher_is_better: bool
    is_examined: bool  # locate must find it healthy, and the goal is only a further bound
    seen: int  # how many inputs the search used
    unseen: int
    notes: list[str]

    @property
    def chosen(self) -> "pd.Series[Any]":
        return self.trials[self.trials["chosen"]].iloc[0]


def repair_card(outcome: Outcome) -> Card:
    chosen, entries = outcome.chosen, []
    if outcome.code:
        facts = [("change", chosen["change"])]
        facts += [("layers", layer_list(chosen["layers"]))] if chosen["layers"] else []
        facts += [("cost", cost)] if (cost := _cost(outcome.trials.iloc[0], chosen)) else []
        entries.append(Entry("", [*facts, (SNIPPET, outcome.code)]))
    title = f"{counted(len(outcome.trials), 'build')} on the target"
    failed = outcome.trials[outcome.trials["time"].isna() & outcome.trials["error"].isna()]
    failures = {f"With “{_name(row['change'])}”, {row['result']}.": None for row in failed.to_dict("records")}
    return Card(outcome.verdict, _headline(outcome), entries, [(title, _table(outcome))], [*failures, *outcome.notes])


def repair_text(outcome: Outcome) -> str:
    card = repair_card(outcome)
    headed = Card(None, f"{outcome.verdict.upper()}: {card.headline}", card.entries, card.tables, card.notes)
    return card_text(headed, top=0, right=(outcome.measure, "bytes", "time"))


def figure_text(value: float) -> str:
    """A cosine needs its digits after the nines."""
    return f"{value:.{min(2 - math.floor(math.log10(1 - value)), 7)}f}" if 0.9 < value < 1 else number(value)


def _headline(outcome: Outcome) -> str:
    before, after = outcome.trials.iloc[0], outcome.chosen
    inputs = counted(outcome.unseen, "unseen input") if outcome.unseen else counted(outcome.seen, "input")
    goal = f"The goal is at {'least' if outcome.higher_is_better else 'most'} {outcome.goal:.6g}."
    if math.isnan(after["error"]):
        change = f"the {outcome.measure} could not be measured"
    elif not outcome.code:
        change = f"the {outcome.measure} is {figure_text(after['error'])} on {inputs}"
    elif math.isnan(before["error"]):
        change = (
            f"the {outcome.measure} could not be measured before, and is now {figure_text(after['error'])} on {inputs}"
        )
    else:
        figures = f"from {figure_text(before['error'])} to {figure_text(after['error'])}"
        change = f"the {outcome.measure} goes {figures} on {inputs}"
    if not outcome.is_examined:
        return f"{change}. {goal}"
    return (
        f"{change}, and locate finds it healthy." if outcome.verdict in (REPAIRED, NOTHING_TO_REPAIR) else f"{change}."
    )


def _cost(before: "pd.Series[Any]", after: "pd.Series[Any]") -> str:
    added, parts = after["bytes"] - before["bytes"], []
    if not math.isnan(added):
        parts.append(f"{byte_size(abs(added))} {'more' if added > 0 else 'less'}" if added else "no more bytes")
    if not math.isnan(after["time"] - before["time"]):
        parts.append(f"{number(after['time'])} ms a run, where it took {number(before['time'])}")
    return "; ".join(parts)


def _table(outcome: Outcome) -> pd.DataFrame:
    trials = outcome.trials
    has_failed, is_chosen = trials["time"].isna() & trials["error"].isna(), trials["chosen"] & bool(outcome.code)
    return pd.DataFrame(
        {
            "change": trials["change"].map(_name),
            "layers": trials["layers"].map(_layers),
            outcome.measure: trials["error"].map(figure_text),
            "bytes": trials["bytes"].map(lambda count: "-" if math.isnan(count) else byte_size(count)),
            "time": trials["time"].map(lambda time: "-" if math.isnan(time) else f"{number(time)} ms"),
            "result": trials["result"].mask(has_failed, "fails") + is_chosen.map({True: ", chosen", False: ""}),
        }
    )


def _layers(layers: list[str]) -> str:
    return module_name(layers[0]) if len(layers) == 1 else counted(len(layers), "layer") if layers else "-"


def _name(change: Any) -> str:
    return "no change" if change == "none" else str(change)

"""What a target's own profiler measured, in a form that needs neither the runtime nor its files."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from inspector.ir.recording import ITEM_COLUMNS, Recording, Run, Spans, Timings

_SAMPLES = {"item": "int64", "run": "int64", "count": "int64", "total": "float64", "own": "float64"}
_SPANS = {"item": "int64", "run": "int64", "start": "float64", "since_run_began": "float64", "duration": "float64"}
_SPANS |= {"is_instruction": "bool"}
_FLAGS = ("counted", "inferred", "foldable", "only_moves")


@dataclass(frozen=True)
class OperatorTimes:
    """Of the runs of one method, in nanoseconds. `items` and `samples` are as in `Timings`."""

    items: pd.DataFrame
    samples: pd.DataFrame
    spans: pd.DataFrame  # the fields of `Spans`, with their run
    lengths: dict[int, float]  # by run. A profiler that slows the model down is given runs of its own

    @classmethod
    def of(cls, recording: Recording, runs: list[Run]) -> "OperatorTimes":
        """Of some runs of one method, which it numbers from 0."""
        timings, scale = recording.timings(runs), 1 / (recording.clock.ticks_per("ns") or 1)
        numbers = {run.number: number for number, run in enumerate(runs)}
        spans = pd.concat([pd.DataFrame(vars(timings.spans(old))).assign(run=new) for old, new in numbers.items()])
        samples = timings.samples.assign(run=timings.samples["run"].map(numbers))
        samples, spans = samples[list(_SAMPLES)].astype(_SAMPLES), spans[list(_SPANS)].astype(_SPANS)
        samples[["total", "own"]] *= scale
        spans[["start", "since_run_began", "duration"]] *= scale
        return cls(_typed(timings.items), samples, spans, {numbers[run.number]: run.ticks * scale for run in runs})

    @classmethod
    def in_sequence(cls, kernels: list[dict[str, Any]], durations: list[list[int]]) -> "OperatorTimes":
        """Of kernels that each run once in every run, with no time between them. `durations` has a list a run."""
        items = pd.DataFrame(kernels).assign(instruction=range(len(kernels)), kind="kernel", counted=True)
        own = np.array(durations, float)
        run, item = np.indices(own.shape).reshape(2, -1)
        samples = pd.DataFrame({"item": item, "run": run, "count": 1, "total": own.ravel(), "own": own.ravel()})
        starts = (own.cumsum(axis=1) - own).ravel()
        spans = samples[["item", "run"]].assign(
            start=starts, since_run_began=starts, duration=own.ravel(), is_instruction=True
        )
        return cls(_typed(items), samples, spans, dict(enumerate(own.sum(axis=1).tolist())))

    def from_run(self, first: int) -> "OperatorTimes":
        """The same, with its runs numbered from `first`."""
        samples, spans = (table.assign(run=table["run"] + first) for table in (self.samples, self.spans))
        lengths = {first + run: length for run, length in self.lengths.items()}
        return replace(self, samples=samples, spans=spans, lengths=lengths)

    def timings(self, runs: list[Run]) -> Timings:
        samples = self.samples[self.samples["run"].isin([run.number for run in runs])]
        item, used = pd.factorize(samples["item"], sort=True)

        def spans(number: int) -> Spans:
            own = self.spans[self.spans["run"] == number].drop(columns="run")
            columns = {str(name): own[name].to_numpy(copy=True) for name in own}
            return Spans(**columns | {"item": np.searchsorted(used, own["item"])})

        items = self.items.iloc[used].reset_index(drop=True)
        return Timings(items, samples.assign(item=item).reset_index(drop=True), spans, self.lengths)

    def to_json(self) -> dict[str, Any]:
        items = self.items.astype(object).where(self.items.notna(), None)
        tables = {"items": items, "samples": self.samples, "spans": self.spans}
        return {name: table.to_dict("list") for name, table in tables.items()} | {"lengths": list(self.lengths.items())}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "OperatorTimes":
        """Raises ValueError, LookupError or TypeError if it is damaged."""
        items, samples, spans = (pd.DataFrame(dict(stored[name])) for name in ("items", "samples", "spans"))
        samples, spans = samples[list(_SAMPLES)].astype(_SAMPLES), spans[list(_SPANS)].astype(_SPANS)
        if not all(table["item"].between(0, len(items) - 1).all() for table in (samples, spans)):
            raise ValueError("a time is of no operator")
        return cls(_typed(items), samples, spans, {int(run): float(length) for run, length in stored["lengths"]})


def _typed(items: pd.DataFrame) -> pd.DataFrame:
    items = items.reindex(columns=ITEM_COLUMNS).astype(object)
    flags = {name: items[name].notna() & items[name].astype(bool) for name in _FLAGS}
    return items.where(items.notna(), None).assign(**flags).astype({"instruction": "Int64"})

"""Compares what two builds computed, run by run."""

from collections.abc import Callable, Iterator
from dataclasses import asdict
from itertools import islice
from typing import Any

import torch

from inspector.diffing.accuracy import AccuracyComparison
from inspector.diffing.aligning import ADDED, REMOVED, REWRITTEN, Match
from inspector.diffing.logged import LoggedTensor, TensorId, logged_tensors
from inspector.diffing.parts import Level, MethodRuns, Part
from inspector.diffing.tolerances import NO_TENSOR, OTHER_INPUTS, QUANTIZED, type_tolerance, value_tolerances
from inspector.ir.graph import layers, references
from inspector.ir.recording import Run
from inspector.ir.trace import loaded
from inspector.numerics.blocks import as_tensor
from inspector.numerics.closeness import Closeness
from inspector.numerics.metrics import Scan, identical
from inspector.numerics.names import COMPARED, dtype_name
from inspector.numerics.regions import regions
from inspector.progress import progress

Row = dict[str, Any]
_WHICH = ("iteration", "output")


class ValueComparison:
    def __init__(
        self, sides: tuple[MethodRuns, MethodRuns], level: Level, pairs: list[Match], limit: float | None
    ) -> None:
        old, new = sides
        self._tolerances = [value_tolerances(side.graph) if side.graph else {} for side in sides]
        self.accuracy = None
        if old.graph and new.graph:
            self.accuracy = AccuracyComparison((old.graph, new.graph), (old.float_outputs, new.float_outputs))
        self._sides, self._level, self._limit = sides, level, limit
        self._by_new = {pair.new.name: pair for pair in pairs if pair.new}
        self._by_old = {pair.old.name: pair for pair in pairs if pair.old}
        self.tensors: list[Row] = []
        self.outputs: list[Row] = []
        self.notes: dict[str, None] = {}
        self.layers: list[str] | None = None  # between the first difference and the tensors that agree

    def compare_runs(self) -> None:
        # A run that failed keeps its place, so that those after it still meet their twins.
        old, new = ([run for run in side.runs if run.has_values or not run.complete] for side in self._sides)
        if len(old) != len(new):
            counts = f"The baseline has {len(old):,} runs with tensors and the candidate {len(new):,}"
            self.notes[f"{counts}; they are compared in order, as far as both go."] = None
        for runs in progress(list(zip(old, new, strict=False)), "comparing", "run"):
            if not all(run.has_values for run in runs):
                continue
            same = self._same_inputs(runs)
            if same is None:
                self.notes["Both are assumed to have had the same inputs."] = None
            if same is False:
                self.outputs.append({"run": runs[1].number, "status": OTHER_INPUTS})
            else:
                self._compare(runs)

    def _same_inputs(self, runs: tuple[Run, Run]) -> bool | None:
        given = [side.recording.inputs for side in self._sides]
        if given[0] is None or given[1] is None:
            return None
        sides = given[0].keyed(runs[0].number), given[1].keyed(runs[1].number)
        if sorted(key for key, _ in sides[0]) == sorted(key for key, _ in sides[1]):  # keywords come in any order
            for side in sides:
                side.sort(key=lambda leaf: leaf[0])
        old, new = ([leaf for _, leaf in side] for side in sides)
        if len(old) != len(new):  # arguments that export froze may be left out
            old, new = ([leaf for leaf in side if hasattr(leaf, "shape")] for side in (old, new))
        return all(map(_same_input, old, new)) if len(old) == len(new) else None

    def _compare(self, runs: tuple[Run, Run]) -> None:
        old, new = (logged_tensors(side, run, self._level) for side, run in zip(self._sides, runs, strict=True))
        before, after = (
            [
                _in_real_numbers(side, *output)
                for output in enumerate(side.recording.trace(run.number, graph=False).outputs)
            ]
            for side, run in zip(self._sides, runs, strict=True)
        )
        if not all(run.complete for run in runs):
            before, after = [], []
        elif self.accuracy:
            self.accuracy.add((runs[0].number, runs[1].number), (before, after))
        # With no graph to say what lies on the way to a tensor, any type in the run may.
        unplaced = [
            type_tolerance([*(held.dtype for held in logged.values()), *map(_dtype, outputs)])
            for logged, outputs in ((old, before), (new, after))
        ]

        def tolerance(*values: str | None) -> float:
            return max(
                known.get(value or "", other)
                for known, value, other in zip(self._tolerances, values, unplaced, strict=True)
            )

        run = {"run": runs[1].number}
        self.tensors += [run | row for row in self._tensor_rows(old, new, tolerance)]
        for index in range(max(len(before), len(after))):
            if index < min(len(before), len(after)):
                allowed = tolerance(*(_result(side, index) for side in self._sides))
                row = self._measured(after[index], before[index], allowed, by_region=True)
            else:
                row = {"status": f"only in the {'candidate' if index < len(after) else 'baseline'}", "differs": True}
            self.outputs.append(run | {"output": index} | row)

    def _tensor_rows(
        self, old: dict[TensorId, LoggedTensor], new: dict[TensorId, LoggedTensor], tolerance: Callable[..., float]
    ) -> Iterator[Row]:
        agreeing: set[str] = set()
        # A quantizer is meant to round small channels away. Whether that matters shows in the model's outputs.
        by_region = not any(side.graph and side.graph.is_quantized for side in self._sides)
        for (name, *which), held in new.items():
            pair = self._by_new.get(name, Match(None, Part(name, None), ADDED))
            other = old.pop((pair.old.name, which[0], which[1]), None) if pair.old else None
            if other is None:
                row: Row = {"status": "only in the candidate"}
            elif self._is_lone(held.norm, self._by_new) or self._is_lone(other.norm, self._by_old):
                row = {"status": "a batch norm is folded into it in one"}
            else:
                actual, expected = held.read(), other.read()
                if pair.presence == REWRITTEN and actual.numel() == expected.numel():
                    expected = expected.reshape(actual.shape)
                row = self._measured(actual, expected, tolerance(other.value, held.value), by_region)
                if not held.is_used:
                    row["differs"] = False
                if not row.get("differs"):
                    agreeing.add(held.value or "")
                elif self.layers is None:
                    self.layers = self._layers_behind(held.value, agreeing)
            yield pair.labels | dict(zip(_WHICH, which, strict=True)) | row
        for name, *which in old:
            labels = self._by_old[name].labels if name in self._by_old else {"node": name}
            yield labels | dict(zip(_WHICH, which, strict=True)) | {"status": "only in the baseline"}

    def _layers_behind(self, value: str | None, agreeing: set[str]) -> list[str]:
        graph = self._sides[1].graph
        nodes = layers(graph.upstream([value], stop=agreeing)) if graph and value else []
        return list(dict.fromkeys(node.origin.module for node in nodes if node.origin.module is not None))

    def _is_lone(self, node: str | None, pairs: dict[str, Match]) -> bool:
        return self._level == "node" and node in pairs and pairs[node or ""].presence in (ADDED, REMOVED)

    def _measured(self, actual: Any, expected: Any, tolerance: float, by_region: bool) -> Row:
        if actual is None and expected is None:
            return {"status": "not a tensor or a number"}
        if actual is None or expected is None:
            return {"status": NO_TENSOR}
        actual, expected = as_tensor(actual), as_tensor(expected)
        row: Row = {"shape": tuple(actual.shape), "dtype": _dtype(actual)}
        if actual.shape != expected.shape:
            return row | {"status": f"shape differs: the baseline is {list(expected.shape)}", "differs": True}
        scan = Scan(actual, expected, Closeness.default(actual.dtype))
        is_level = tolerance == QUANTIZED and actual.itemsize <= 2
        is_exact = not (actual.is_floating_point() or actual.is_complex() or is_level)
        metrics, limit = scan.metrics(), self._limit if self._limit is not None else 0 if is_exact else tolerance
        differs = bool(scan.nonfinite_mismatches or metrics.rel_l2 > limit)
        row |= {"status": COMPARED, **asdict(metrics), "allowed": limit, "differs": differs}
        has_scales = all(side.is_floating_point() or side.is_complex() for side in (actual, expected))
        if by_region and has_scales and not differs and metrics.max_abs > 0:
            row |= _by_region(actual, expected, limit)
        return row


def _by_region(actual: torch.Tensor, expected: torch.Tensor, limit: float) -> Row:
    """The first small region of the tensor that differs, if one does."""
    for region in islice(regions(expected), 1, None):
        error, allowed = region.error(actual, expected), region.allowed(limit)
        if error > allowed:
            return {"region": region.name, "region_rel_l2": error, "region_allowed": allowed, "differs": True}
    return {}


def _in_real_numbers(side: MethodRuns, index: int, stored: Any) -> Any:
    """An output that a quantizer makes is compared by what its integers stand for."""
    output, maker = loaded(stored), side.graph.producers.get(_result(side, index) or "") if side.graph else None
    if maker and maker.info.grid and torch.is_tensor(output) and not output.is_floating_point():
        return (output.float() - maker.info.grid.zero_point) * maker.info.grid.scale
    return output


def _result(side: MethodRuns, index: int) -> str | None:
    return next(references(list(side.graph.results[index : index + 1])), None) if side.graph else None


def _same_input(old: Any, new: Any) -> bool:
    if not all(hasattr(side, "shape") for side in (old, new)):
        return not hasattr(old, "shape") and not hasattr(new, "shape") and bool(old == new)
    a, b = torch.as_tensor(old), torch.as_tensor(new)
    return identical(a, b.to(a.dtype)) or identical(a.to(b.dtype), b)  # a narrow model's inputs are rounded


def _dtype(value: Any) -> str:
    return dtype_name(getattr(value, "dtype", ""))

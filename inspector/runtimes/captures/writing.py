"""Saves captures in folders that need no runtime to be read."""

import json
import re
import secrets
import shutil
import zipfile
import zlib
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import torch

from inspector.io.writing import WholeFiles
from inspector.ir.arithmetic import Arithmetic
from inspector.ir.graph import Graph
from inspector.runtimes.captures import layout
from inspector.runtimes.captures.capture import Capture, CapturedRun
from inspector.runtimes.captures.dumping import write_dump
from inspector.runtimes.captures.graph_json import graph_to_json
from inspector.runtimes.captures.ownership import CaptureFolder


@dataclass(frozen=True)
class _Weights:
    """Where a capture's weights are. `key` tells them from those of another search into the same folder."""

    key: str
    sibling: str | None = None  # the folder beside its own that has them


def folder_for_capture(path: Path) -> CaptureFolder:
    return CaptureFolder(path, "program")


def save_capture(capture: Capture, folder: CaptureFolder) -> None:
    with WholeFiles() as files:
        _write(files, folder, capture, _Weights(secrets.token_hex(8)))
    folder.prune()


class SearchFolder:
    """Has a subfolder for each capture of one search."""

    def __init__(self, root: Path) -> None:
        """Raises if an earlier search's subfolder has files that are not its own."""
        self._root = root
        names = [path.name for path in root.glob("*") if re.fullmatch(layout.SEARCH_STEP, path.name)]
        self._earlier = {name: folder_for_capture(root / name) for name in names}

    def save(self, captures: list[Capture], diagnosed: Capture) -> Path:
        """Returns the folder of the diagnosed capture. That one is whole, and the others take their weights from it."""
        named = {f"{number}-{capture.taps}-taps": capture for number, capture in enumerate(captures, 1)}
        main = next(name for name, capture in named.items() if capture.runs[0].outputs is diagnosed.runs[0].outputs)
        stored: dict[int, _Weights] = {}
        with WholeFiles() as files:
            for name in dict.fromkeys([main, *named]):
                capture = diagnosed if name == main else _without_programs(named[name])
                identity = id(capture.tensors().weights)
                weights = stored.get(identity) or _Weights(secrets.token_hex(8))
                stored.setdefault(identity, replace(weights, sibling=name))
                _write(files, self._earlier.get(name) or folder_for_capture(self._root / name), capture, weights)
            for name in self._earlier.keys() - named.keys():
                self._earlier[name].clear(files)
        for folder in self._earlier.values():
            folder.prune()
        return self._root / main


def _without_programs(capture: Capture) -> Capture:
    """The target's program and its data files hold the weights once more. Its timings do not."""
    return replace(capture, files={name: file for name, file in capture.files.items() if name.endswith(".etdp")})


def _write(files: WholeFiles, folder: CaptureFolder, capture: Capture, weights: _Weights) -> None:
    with folder.open(files, layout.BUFFER) as buffer:
        dump = write_dump(capture, buffer)
    for name, source in capture.files.items():
        with folder.open(files, name) as file, source.open() as original:
            shutil.copyfileobj(original, file)
    with folder.open(files, layout.INPUTS) as file:
        torch.save(capture.tensors().inputs[: len(capture.runs)], file)
    checksums = {"dump": zlib.crc32(dump), "buffer": folder.digest(layout.BUFFER)}
    with folder.open(files, layout.GRAPH) as file:
        _write_graph_file(file, capture, weights, checksums)
    folder.finish(files, dump)


def _write_graph_file(file: BinaryIO, capture: Capture, weights: _Weights, checksums: dict[str, Any]) -> None:
    graphs, tensors = list(dict.fromkeys(run.graph for run in capture.runs)), capture.tensors()
    manifest = {
        "version": layout.VERSION,
        "backend": capture.backend,
        "taps": capture.taps,
        "is_converted": capture.is_converted,
        "measured": capture.measured and _measured_to_json(capture.measured),
        "notes": capture.notes,
        "experiments": [astuple(replace(experiment, module=None)) for experiment in capture.experiments],
        "weights": astuple(weights),
        "checksums": checksums,
        "runs": [_run_to_json(run, graphs) for run in capture.runs],
        "graphs": [graph_to_json(graph) for graph in graphs],
    }
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(layout.MANIFEST, json.dumps(manifest))
        with archive.open(layout.RUN_TENSORS, "w", force_zip64=True) as member:
            by_run = {"inputs": tensors.inputs, "expected": tensors.expected, "float_outputs": tensors.float_outputs}
            generated = {run: list(step) for run, step in tensors.generated.items()}
            torch.save(by_run | {"generated": generated, "method_weights": tensors.method_weights}, member)
        if capture.times:  # of a backend's metadata, it keeps what JSON can hold
            times = json.dumps([method.to_json() for method in capture.times], default=lambda _: None)
            archive.writestr(layout.TIMES, times)
        if weights.sibling is None:
            with archive.open(layout.WEIGHTS, "w", force_zip64=True) as member:
                torch.save(tensors.weights, member)


def _measured_to_json(arithmetic: Arithmetic) -> dict[str, Any]:
    plain = {
        name: getattr(arithmetic, name)
        for name in ("narrow_type", "weight_bits", "saturates", "truncates", "float32_sums")
    }
    return plain | {"quantizes": arithmetic.quantizes.value}


def _run_to_json(run: CapturedRun, graphs: list[Graph]) -> dict[str, Any]:
    return {
        "graph": graphs.index(run.graph),
        "method": run.method,
        "values": list(run.values),
        "failure": run.failure and astuple(run.failure),
        "findings": [astuple(finding) for finding in run.findings],
        "unchecked": run.unchecked,
        "bounds": run.bounds,
    }

"""How often `diff` calls a model slower than itself, over captures made by separate processes.

Give a folder to keep the captures. Those that it already has are used again.
"""

import itertools
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from cases import ROOT
from tabulate import tabulate

import inspector
from inspector.diffing.drift import SLOWER, UNSURE, Series, judged_change
from inspector.diffing.latency import series
from inspector.diffing.limits import MAX_SLOWDOWN
from inspector.diffing.parts import Build, methods_of
from inspector.dump import session_of

CAPTURES, WARMUP, RUNS, PAUSE = 40, 2, 30, 0.1
TOKENS = {"small": 8, "large": 64}  # by model
FACTORS = (1.25, 1.5, 2, 3)
ON_RUNTIME = f"""
import sys, time, torch
from executorch.runtime import Runtime
for name, length in {TOKENS}.items():
    content = open(f"{{sys.argv[1]}}/{{name}}.pte", "rb").read()
    program = Runtime.get().load_program(content, enable_etdump=True, debug_buffer_size=0)
    method, tokens = program.load_method("forward"), torch.arange(length)[None]
    for _ in range({WARMUP + RUNS}):
        method.execute([tokens])
    for _ in range({RUNS}):
        time.sleep({PAUSE})
        method.execute([tokens])
    program.write_etdump_result_to_file(f"{{sys.argv[1]}}/{{name}}-{{sys.argv[2]}}.etdp", None)
"""
EXPORT = f"""
import sys, capture, make_corpus, torch
from torch import nn
for name, length in {TOKENS}.items():
    case = make_corpus.CASES["gpt"]()
    if name == "large":
        layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
        case.methods = {{"forward": nn.Sequential(nn.Embedding(length, 128), layer).eval()}}
    case.runs = [("forward", (torch.arange(length)[None],))]
    open(f"{{sys.argv[1]}}/{{name}}.pte", "wb").write(capture.lower(case, case.methods).buffer)
"""


def python(script: str, *arguments: object) -> None:
    command = [sys.executable, "-c", script, *map(str, arguments)]
    subprocess.run(command, check=True, capture_output=True, cwd=ROOT / "tests" / "support" / "capturing")


def capture_all(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    if not (folder / "large.pte").exists():
        python(EXPORT, folder)
    for index in range(CAPTURES):
        if not (folder / f"large-{index}.etdp").exists():
            python(ON_RUNTIME, folder, index)


def times_of(path: Path) -> Iterator[tuple[str, Series]]:
    """Each way in which a user might have made this capture."""
    (method,) = methods_of(Build(session_of(inspector.load(path)).recording, lambda run: None)).values()
    for spacing, first in (("back to back", WARMUP), (f"{PAUSE} s apart", WARMUP + RUNS)):
        for count in (5, 10, RUNS):
            found = series(method, method.runs[first : first + count], np.ones(count))
            yield f"{count}, {spacing}", found
        yield f"{RUNS}, {spacing}, operators not timed", replace(found, parts=found.parts[:0])


def shares(captures: list[Series], factor: float) -> tuple[float, float]:
    """Of all pairs, those that fail and those that are inconclusive, if the candidate is slower by `factor`."""
    slowed = [replace(one, runs=factor * one.runs, parts=factor * one.parts) for one in captures]
    pairs = itertools.permutations(range(len(captures)), 2)
    statuses = Counter(judged_change(captures[old], slowed[new], MAX_SLOWDOWN)["status"] for old, new in pairs)
    return statuses[SLOWER] / statuses.total(), statuses[UNSURE] / statuses.total()


def main() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(sys.argv[1] if sys.argv[1:] else scratch).absolute()
        capture_all(folder)
        for model in TOKENS:
            captures = [dict(times_of(folder / f"{model}-{index}.etdp")) for index in range(CAPTURES)]
            for way in captures[0]:
                own = [capture[way] for capture in captures]
                slowdowns = (shares(own, factor) for factor in FACTORS)
                found = [f"{failed:.0%} / {abs(1 - failed - unsure):.0%}" for failed, unsure in slowdowns]
                rows.append([model, way, *shares(own, 1), *found])
    headers = ["model", "runs a side", "false alarms", "inconclusive", *(f"{factor}x" for factor in FACTORS)]
    print(f"{CAPTURES * (CAPTURES - 1):,} pairs of {CAPTURES} captures. Of a slowdown: fails / passes")
    print(tabulate(rows, headers, "github", floatfmt=".1%"))


if __name__ == "__main__":
    main()

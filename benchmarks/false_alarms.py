"""How often `diff` calls a model slower than itself, over captures made by separate processes."""

import itertools
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from cases import ROOT
from tabulate import tabulate

import inspector
from inspector.diffing.changes import MAX_SLOWDOWN
from inspector.diffing.latency import SLOWER, relative_change, statuses

CAPTURES, RUNS = 40, 30
ON_RUNTIME = """
import sys, time, torch
from executorch.runtime import Runtime
program = Runtime.get().load_program(open(sys.argv[1], "rb").read(), enable_etdump=True, debug_buffer_size=0)
method, tokens = program.load_method("forward"), torch.arange(8)[None]
for _ in range(2 + int(sys.argv[3])):
    method.execute([tokens])
for _ in range(int(sys.argv[3])):
    time.sleep(0.1)
    method.execute([tokens])
program.write_etdump_result_to_file(sys.argv[2], None)
"""
EXPORT = """
import sys, capture, make_corpus
case = make_corpus.CASES["gpt"]()
case.runs = [("forward", (make_corpus.torch.arange(8)[None],))]
open(sys.argv[1], "wb").write(capture.lower(case, case.methods).buffer)
"""


def python(script: str, *arguments: object) -> None:
    command = [sys.executable, "-c", script, *map(str, arguments)]
    subprocess.run(command, check=True, capture_output=True, cwd=ROOT / "tests" / "support" / "capturing")


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        python(EXPORT, program := Path(scratch, "model.pte"))
        times = []
        for index in range(CAPTURES):
            python(ON_RUNTIME, program, dump := Path(scratch, f"{index}.etdp"), RUNS)
            times.append(inspector.load(dump).runs()["duration"][2:].to_numpy())
    rows = []
    for spacing, first in (("back to back", 0), ("0.1 s apart", RUNS)):
        old, new = (np.array(side)[:, first:] for side in zip(*itertools.permutations(times, 2), strict=True))
        for runs in (5, 10, RUNS):
            changes = [relative_change(old[:, :runs], factor * new[:, :runs]) for factor in (1, 1.25, 1.5, 2)]
            alarms = (statuses(*change.T[1:], runs, MAX_SLOWDOWN) == SLOWER for change in changes)
            rows.append([f"{runs}, {spacing}", *map(np.mean, alarms)])
    headers = ["runs", "false alarms", "found: 25% slower", "50% slower", "twice as slow"]
    print(f"{len(old):,} pairs of {CAPTURES} captures")
    print(tabulate(rows, headers, "github", floatfmt=".1%"))


if __name__ == "__main__":
    main()

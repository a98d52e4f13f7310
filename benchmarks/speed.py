"""Whole-process time and peak memory beside ExecuTorch's Inspector: `make bench`, or `speed.py [WORK...]`."""

import argparse
import compileall
import os
import statistics
import subprocess
import sys
import tempfile
import time

from cases import ROOT, case
from tabulate import tabulate

_OPEN = """
import sys
from executorch.devtools import Inspector
folder = sys.argv[1]
"""
PEER_PROFILE = f"{_OPEN}Inspector(folder + '/model.etdp', etrecord=folder + '/model.etrecord').print_data_tabular()"
PEER_GAP = f"""{_OPEN}
files = {{"etrecord": folder + "/model.etrecord", "debug_buffer_path": folder + "/debug.bin"}}
print(Inspector(folder + "/model.etdp", **files).calculate_numeric_gap("MSE"))
"""

# name -> verb, case, and the peer's script
WORK = {
    "profile-big": ("profile", "big_profile", PEER_PROFILE),
    "profile-cnn": ("profile", "cnn", PEER_PROFILE),
    "profile-resnet": ("profile", "big_resnet50", PEER_PROFILE),
    "diagnose-resnet": ("diagnose", "big_resnet50", PEER_GAP),
}


def measure(command: list[object], repeats: int) -> tuple[float, float]:
    """Median seconds and megabytes."""
    seconds, megabytes = [], []
    for _ in range(repeats):
        start = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise SystemExit(f"failed: {command}")
        seconds.append(time.perf_counter() - start)
        megabytes.append(usage.ru_maxrss * 1024 / 1e6)
    return statistics.median(seconds), statistics.median(megabytes)


def trace_export(repeats: int) -> str:
    """A tenth of the runs beside all of them shows whether memory grows with the output."""
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        output = os.path.join(folder, "trace.json")
        for runs in ("0-99", "0-999"):
            command = [sys.executable, "-m", "inspector", "export", case("big_profile"), "--runs", runs, "-o", output]
            rows.append([f"export of runs {runs}", *measure(command, repeats), os.path.getsize(output) / 1e6])
    return tabulate(rows, ["work", "s", "MB", "output MB"], tablefmt="github", floatfmt=("", ".2f", ".0f", ".0f"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", nargs="*", help=", ".join(WORK))
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--peer-repeats", type=int, default=3)
    arguments = parser.parse_args()
    compileall.compile_dir(ROOT / "inspector", quiet=1)  # as pip has for the peer
    rows = []
    for name in arguments.work or WORK:
        verb, capture, script = WORK[name]
        ours = measure([sys.executable, "-m", "inspector", verb, case(capture)], arguments.repeats)
        theirs = measure([sys.executable, "-c", script, case(capture)], arguments.peer_repeats)
        rows.append([f"{verb} {capture}", *ours, *theirs, theirs[0] / ours[0], theirs[1] / ours[1]])
    headers = ["work", "s", "MB", "ExecuTorch s", "ExecuTorch MB", "times faster", "times leaner"]
    print(tabulate(rows, headers, tablefmt="github", floatfmt=("", ".2f", ".0f", ".1f", ".0f", ".1f", ".1f")))
    print(trace_export(arguments.repeats))


if __name__ == "__main__":
    main()

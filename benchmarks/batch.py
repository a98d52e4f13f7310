"""`inspector batch` on farms of small dumps: is time linear, is memory flat, and do two workers help?"""

import os
import statistics
import sys
import tempfile
from pathlib import Path

from cases import case
from speed import measure
from tabulate import tabulate


def make_farm(root: Path, count: int) -> None:
    """One dump in ten has a fault. They share a record."""
    os.makedirs(root)
    (root / "model.etrecord").symlink_to(case("cnn") / "model.etrecord")
    for index in range(count):
        os.makedirs(folder := root / f"device{index % 7}" / str(index))
        for name in ("model.etdp", "debug.bin", "inputs.pt"):
            (folder / name).symlink_to(case("example_inputs_only" if index % 10 else "fault_channel") / name)


def main() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for count, workers in ((250, 1), (500, 1), (1000, 1), (1000, 2)):
            make_farm(farm := Path(scratch, f"{count}-{workers}"), count)
            command = [sys.executable, "-m", "inspector", "batch", farm, "--workers", workers, "-o"]
            fresh = [measure([*command, f"{farm}-out{turn}"], 1) for turn in range(3)]
            seconds, megabytes = map(statistics.median, zip(*fresh, strict=True))
            rows.append([count, workers, seconds, megabytes, measure([*command, f"{farm}-out0"], 3)[0]])
    print(tabulate(rows, ["dumps", "workers", "s", "MB of the largest process", "rerun s"], "github", floatfmt=".1f"))
    print(f"Two workers are {rows[-2][2] / rows[-1][2]:.2f} times as fast as one.")


if __name__ == "__main__":
    main()

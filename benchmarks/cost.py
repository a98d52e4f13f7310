"""How the cost of one kind of work stands to that of another: `cost.py [WORK...]`."""

import statistics
import sys
import tempfile
import time
from pathlib import Path

from cases import ROOT, case
from speed import measure
from tabulate import tabulate

REPEATS = 3


def command(*arguments) -> tuple[float, float]:
    return measure([sys.executable, "-m", "inspector", *arguments], REPEATS)


def in_process(work) -> float:
    seconds = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def report(folder: Path):
    diagnose, _ = command("diagnose", case("big_resnet50"))
    for name in ("big_resnet50", "resnet50_int8"):
        seconds, _ = command("report", case(name), "-o", folder / "report.html")
        yield f"report of {name}, and diagnose of big_resnet50, s", seconds, diagnose
    seconds, _ = command("report", case("resnet50_int8"), "--skip-quantization", "-o", folder / "report.html")
    yield "the same with no ranking of quantizers, s", seconds, diagnose


def unrolled(folder: Path):
    import inspector

    for kind, names in (("an", ("lstm_300", "lstm_30")), ("a delegated", ("lstm_100_xnnpack", "lstm_10_xnnpack"))):
        long, short = (in_process(lambda name=name: inspector.load(case(name)).profile()) for name in names)
        yield f"profile of {kind} LSTM: {' and '.join(names)}, s", long, short


def failing(folder: Path):
    import torch

    import inspector

    expected = [torch.randn(8, 8) for _ in range(5000)]
    wrong, right = ([tensor + offset for tensor in expected] for offset in (1, 1e-7))
    times = (in_process(lambda actual=actual: inspector.compare(actual, expected)) for actual in (wrong, right))
    yield "compare of 5,000 small tensors that fail and that pass, s", *times


def log(folder: Path):
    line = b"I [executorch:arm_executor_runner.cpp:123] a line of boot noise 12345\n"
    with (path := folder / "console.log").open("wb") as file:
        file.writelines(line * (2**20 // len(line)) for _ in range(250))
        file.write((ROOT / "tests" / "data" / "logs" / "plain.log").read_bytes())
    yield (
        "peak memory of info on a console log, and the log's size, MB",
        command("info", path)[1],
        path.stat().st_size / 1e6,
    )


# The log comes first, as a child's peak memory counts what its parent held.
WORK = {"log": log, "report": report, "unrolled": unrolled, "failing": failing}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        rows = [row for name in sys.argv[1:] or WORK for row in WORK[name](Path(scratch))]
    rows = [[*row, row[1] / row[2]] for row in rows]
    print(tabulate(rows, ["work", "first", "second", "ratio"], tablefmt="github", floatfmt=".3g"))

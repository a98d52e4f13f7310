"""inspector.compare beside torch.testing.assert_close on 32 Mi float32 pairs, each in a process of its own."""

import contextlib
import multiprocessing
import resource
import statistics
import time

import torch
from tabulate import tabulate

import inspector

COUNT = 32 << 20
CASES = {"every element close": 1e-7, "every element wrong": 1e-1}


def peer(actual: torch.Tensor, expected: torch.Tensor) -> None:
    with contextlib.suppress(AssertionError):
        torch.testing.assert_close(actual, expected)


def ours(actual: torch.Tensor, expected: torch.Tensor) -> None:
    inspector.compare(actual, expected)


def one_read(actual: torch.Tensor, expected: torch.Tensor) -> None:
    actual.sum(), expected.sum()


def measure(work, noise: float) -> tuple[float, float]:
    """Median seconds, and the megabytes by which the work raises the process's peak."""
    expected = torch.randn(COUNT)
    actual = torch.randn(COUNT).mul_(noise).add_(expected)
    work(actual[:1000], expected[:1000])
    before, seconds = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, []
    for _ in range(7):
        start = time.perf_counter()
        work(actual, expected)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds), (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024 / 1e6


if __name__ == "__main__":
    rows = []
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name, noise in CASES.items():
            mine, theirs, floor = (pool.apply(measure, (work, noise)) for work in (ours, peer, one_read))
            rows.append([name, *mine, *theirs, theirs[0] / mine[0], mine[0] / floor[0]])
    headers = ["pairs", "s", "extra MB", "torch s", "torch extra MB", "times faster", "times one read"]
    print(tabulate(rows, headers, tablefmt="github", floatfmt=("", ".3f", ".0f", ".3f", ".0f", ".1f", ".0f")))

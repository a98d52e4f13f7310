"""inspector.compare beside torch.testing.assert_close on 32 Mi float32 pairs, each in a process of its own."""

import contextlib
import multiprocessing
import resource
import statistics
import time

import torch
from tabulate import tabulate

import inspector
from inspector.numerics.blocks import BLOCK

COUNT = 32 << 20
CASES = {"every element close": 1e-7, "every element wrong": 1e-1}


def peer(actual: torch.Tensor, expected: torch.Tensor) -> None:
    with contextlib.suppress(AssertionError):
        torch.testing.assert_close(actual, expected)


def ours(actual: torch.Tensor, expected: torch.Tensor) -> None:
    inspector.compare(actual, expected)


def sums_alone(actual: torch.Tensor, expected: torch.Tensor) -> None:
    """The floor: the float64 sums behind MSE, cosine and PCC, with no tolerance, peaks or worst elements."""
    scratch = torch.empty(3, BLOCK, dtype=torch.float64)
    for actual_block, expected_block in zip(actual.split(BLOCK), expected.split(BLOCK), strict=True):
        a, e, error = scratch[:, : len(actual_block)]
        torch.sub(a.copy_(actual_block), e.copy_(expected_block), out=error)
        a.dot(a), e.dot(e), a.dot(e), error.dot(error), a.sum(), e.sum()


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
            mine, theirs, floor = (pool.apply(measure, (work, noise)) for work in (ours, peer, sums_alone))
            rows.append([name, *mine, *theirs, theirs[0] / mine[0], floor[0]])
    headers = ["pairs", "s", "extra MB", "torch s", "torch extra MB", "times faster", "sums alone s"]
    print(tabulate(rows, headers, tablefmt="github", floatfmt=("", ".3f", ".0f", ".3f", ".0f", ".1f", ".3f")))

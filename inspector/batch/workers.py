"""Runs jobs on local processes or on Dask, and outlives a worker's death."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, ProcessPoolExecutor, wait
from itertools import islice
from typing import Any

from inspector.batch.analysing import Options, Rows, analyse
from inspector.batch.jobs import Job
from inspector.exceptions import InspectorError, warn

Results = Iterator[tuple[Job, str | None, Rows]]

_QUEUED = 3  # jobs a worker: enough to keep it busy, and few enough to keep memory flat
_DIED: Rows = {"dumps": [{"error": "each worker that took this dump died; see whether it has enough memory"}]}


def run_locally(jobs: list[Job], options: Options, workers: int) -> Results:
    pending = deque(jobs)
    while pending:
        lost: list[Job] = []
        yield from _until_broken(pending, lost, options, min(workers, len(pending)))
        # Any of these may have killed its worker, so they go one at a time.
        suspects = deque(lost)
        while suspects:
            guilty: list[Job] = []
            yield from _until_broken(suspects, guilty, options, 1, queued=1)
            yield from ((job, None, _DIED) for job in guilty)


def _until_broken(
    pending: deque[Job], lost: list[Job], options: Options, workers: int, queued: int = _QUEUED
) -> Results:
    running: dict[Future[Any], Job] = {}
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _serve)
    try:
        while pending or running:
            while pending and len(running) < queued * workers:
                future = pool.submit(analyse, pending[0], options)
                running[future] = pending.popleft()
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                stamp, rows = future.result()
                yield running.pop(future), stamp, rows
    except BrokenExecutor:
        lost += running.values()
    finally:
        pool.shutdown(cancel_futures=True)


def _serve() -> None:
    """A worker leaves Ctrl-C to the batch, and does not outlive it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def run_on_dask(jobs: list[Job], options: Options, address: str) -> Results:
    """Dask gives a dead worker's tasks to the others by itself."""
    try:
        import distributed
    except ImportError:
        raise InspectorError('--scheduler needs Dask; install it with pip install ".[dask]" in the clone') from None
    dask: Any = distributed
    try:
        client = dask.Client(address, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InspectorError(f"{address}: no Dask scheduler answers ({error}); start one with dask scheduler") from None
    with client:
        if not (threads := sum(client.nthreads().values())):
            warn(f"{address}: has no workers yet; the batch waits for one")
        running: dict[Any, Job] = {}
        pending, finished = iter(jobs), dask.as_completed(loop=client.loop)
        while True:
            for job in islice(pending, max(_QUEUED * threads, 32) - len(running)):
                running[future := client.submit(analyse, job, options, pure=False)] = job
                finished.add(future)
            if (future := next(finished, None)) is None:
                return
            try:
                stamp, rows = future.result()
            except dask.KilledWorker:
                stamp, rows = None, _DIED
            except Exception as error:  # the task catches its own, so this is the cluster's
                raise InspectorError(
                    f"{address}: the cluster failed ({type(error).__name__}: {error}); see that it runs and that its "
                    "workers have inspector, then run the batch again"
                ) from None
            yield running.pop(future), stamp, rows

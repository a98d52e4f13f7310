"""One batch: what is missing or changed is analysed, and the tables are written anew."""

import hashlib
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import pandas as pd

from inspector.formats.writing import make_folder
from inspector.progress import progress
from inspector.workflows.batch.analysing import Options
from inspector.workflows.batch.jobs import Job
from inspector.workflows.batch.ledger import open_ledger
from inspector.workflows.batch.tables import COLUMNS, summarise, write_tables
from inspector.workflows.batch.workers import Results


def run_batch(
    jobs: list[Job], output: Path, options: Options, device_level: int, run: Callable[[list[Job], Options], Results]
) -> tuple[int, dict[str, pd.DataFrame]]:
    """How many dumps were analysed now, and the summary of all."""
    context = repr([version("dump-inspector"), COLUMNS, options])

    def stamped(files: str) -> str:
        return hashlib.sha256(ascii([context, files]).encode()).hexdigest()

    make_folder(output)
    with open_ledger(output / ".ledger.sqlite") as ledger:
        due = sorted(
            (job for job in jobs if not ledger.has(job.name, stamped(job.stamp()))), key=lambda job: job.record or ""
        )
        for job, stamp, rows in progress(run(due, options), "analysing", "dump", len(due)) if due else ():
            ledger.put(job.name, stamp and stamped(stamp), rows)
        labels = ({"dump": job.name, "device": "/".join(job.name.split("/")[:device_level])} for job in jobs)
        write_tables(output, ((label, ledger.get(label["dump"])) for label in labels))
    return len(due), summarise(output)

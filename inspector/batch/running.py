"""One batch: what is missing or changed is analysed, and the tables are written anew."""

import hashlib
import json
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from importlib.metadata import version
from pathlib import Path

import pandas as pd

from inspector.batch.analysing import Options, Rows
from inspector.batch.jobs import Job
from inspector.batch.tables import COLUMNS, summarise, write_tables
from inspector.batch.workers import Results
from inspector.exceptions import InspectorError
from inspector.io.writing import make_folder
from inspector.progress import progress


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


class Ledger:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def has(self, name: str, stamp: str) -> bool:
        query = "SELECT 1 FROM dumps WHERE name = ? AND stamp = ?"
        return self._database.execute(query, (ascii(name), stamp)).fetchone() is not None

    def put(self, name: str, stamp: str | None, rows: Rows) -> None:
        self._database.execute("REPLACE INTO dumps VALUES (?, ?, ?)", (ascii(name), stamp, json.dumps(rows)))

    def get(self, name: str) -> Rows:
        rows: Rows = json.loads(
            self._database.execute("SELECT content FROM dumps WHERE name = ?", (ascii(name),)).fetchone()[0]
        )
        return rows


@contextmanager
def open_ledger(path: Path) -> Iterator[Ledger]:
    try:
        with closing(sqlite3.connect(path, isolation_level=None)) as database:
            database.execute("PRAGMA journal_mode = WAL")
            database.execute("PRAGMA synchronous = NORMAL")
            database.execute("CREATE TABLE IF NOT EXISTS dumps (name TEXT PRIMARY KEY, stamp TEXT, content TEXT)")
            yield Ledger(database)
    except sqlite3.Error as error:
        raise InspectorError(
            f"{path}: cannot be used ({error}); free some space, or remove it to start afresh"
        ) from None

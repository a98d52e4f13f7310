"""Keeps each dump's rows from the moment they arrive, so that an interrupted batch can go on."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from inspector.exceptions import InspectorError
from inspector.workflows.batch.analysing import Rows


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

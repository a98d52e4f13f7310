"""Progress bars, drawn only where a person is watching and only once the work has proved long."""

import sys
from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")

QUIET_SECONDS = 1.0


def progress(items: Iterable[T], label: str, unit: str, total: int | None = None) -> Iterable[T]:
    if not (sys.stderr.isatty() or "ipykernel" in sys.modules):
        return items
    return tqdm(items, desc=label, unit=unit, total=total, delay=QUIET_SECONDS, leave=False)

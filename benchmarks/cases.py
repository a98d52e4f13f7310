"""The large captures, made on first use and kept in build/cases."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
FOLDER = ROOT / "build" / "cases"


def case(name: str) -> Path:
    if (small := ROOT / "tests" / "data" / "corpus" / name).exists():
        return small
    if not (FOLDER / name / "truth.json").exists():
        script = "make_corpus.py" if name.startswith("big_") else "large.py"
        subprocess.run([sys.executable, ROOT / "tests" / "support" / "capturing" / script, FOLDER, name], check=True)
    return FOLDER / name

"""Finds the examples in the README and the docs, and runs the notebooks."""

import re
from pathlib import Path

import nbclient
import nbformat

ROOT = Path(__file__).parents[2]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


def notebooks(with_executorch):
    paths = sorted(ROOT.glob("notebooks/*.ipynb"))
    return [path.name for path in paths if ("needs `executorch`" in path.read_text()) == with_executorch]


def kinds_of_output(name):
    notebook = nbformat.read(ROOT / "notebooks" / name, as_version=4)
    nbclient.execute(notebook, cwd=ROOT / "notebooks", timeout=900)
    return {kind for cell in notebook.cells for output in cell.get("outputs", []) for kind in output.get("data", {})}

"""Finds the examples in the README and the docs, and runs the notebooks. As a script, it renews their outputs."""

import re
import sys
from pathlib import Path

import nbclient
import nbformat

ROOT = Path(__file__).parents[2]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
NEEDS_TRANSFORMERS = ROOT / "notebooks" / "language_model.ipynb"  # make test-slow runs it


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


def executed(notebook, folder=ROOT / "notebooks", **options):
    return nbclient.execute(notebook, cwd=folder, timeout=900, record_timing=False, **options)


def outputs_of(notebook):
    """Less those of progress bars, which have been emptied."""
    return [output for cell in notebook.cells for output in cell.get("outputs", []) if output.get("data") != {}]


if __name__ == "__main__":
    for path in list(map(Path, sys.argv[1:])) or NOTEBOOKS:
        notebook = executed(nbformat.read(path, as_version=4))
        cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
        for cell in cells:
            cell.outputs = [output for output in cell.outputs if output.get("data") != {}]
        # What other packages say as they are imported depends on the environment.
        cells[0].outputs = [output for output in cells[0].outputs if output.get("name") != "stderr"]
        path.write_text(nbformat.writes(notebook).replace(f"{ROOT}/", "") + "\n")

"""Real captures from ExecuTorch's Arm64 build on emulated CPUs, made by capturing/arm64.py."""

import contextlib
import json

import pytest
from cases import DATA

import inspector

FOLDERS = [truth.parent for truth in sorted(DATA.glob("arm64/*/truth.json"))]


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_the_diagnosis_agrees_with_the_truth(folder):
    truth = json.loads((folder / "truth.json").read_text())
    malformed = "float16" in folder.name
    with pytest.warns(inspector.InspectorWarning, match="salvaged") if malformed else contextlib.nullcontext():
        diagnosis = inspector.load(folder).diagnose()

    assert diagnosis.verdict == truth["verdict"]
    # Of a list of float16 tensors, such as the outputs of a split, the runtime writes only the first.
    assert set(diagnosis.unchecked["reason"]) <= ({"not logged"} if malformed else set())
    # A delegate is blamed as a whole, with all the modules in it.
    blamed = [set(row.modules) if row.kind == "delegate" else {row.module} for row in diagnosis.culprits.itertuples()]
    planted = set(truth["culprits"])
    assert planted <= set().union(*blamed)
    assert all(modules & planted for modules in blamed)

"""The real captures in data/, and ways to alter a copy of one."""

import json
import zipfile
from pathlib import Path

import score

import inspector
from inspector.dump import session_of

DATA = Path(__file__).parents[1] / "data"
CORPUS = DATA / "corpus"
FLOWS = DATA / "flows"  # made by capturing/flows.py
FIELD = DATA / "field"  # runs that were once judged wrongly
LANGUAGE = DATA / "language"  # made by capturing/language.py
QUANTIZED = DATA / "quantized"  # made by capturing/quantized.py
BUGS = DATA / "bugs"  # made by capturing/bugs.py
CASES = {truth.parent.name: score.read_case(truth.parent) for truth in sorted(CORPUS.glob("*/truth.json"))}
GRAPH = "edge_dialect_exported_program/forward"


def load(name, **options):
    return inspector.load(CORPUS / name, **options)


def load_without_inputs(name, **options):
    files = {"record": CORPUS / name / "model.etrecord", "buffer": CORPUS / name / "debug.bin"}
    return inspector.load(CORPUS / name / "model.etdp", **(files | options))


def trace_of(dump, run=0):
    return session_of(dump).recording.trace(run)


def members(folder):
    with zipfile.ZipFile(folder / "model.etrecord") as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def rewrite_record(folder, changes):
    """`changes` maps a member to its new bytes, or to None to remove it."""
    contents = members(folder) | changes
    with zipfile.ZipFile(folder / "model.etrecord", "w") as archive:
        for name, data in contents.items():
            if data is not None:
                archive.writestr(name, data)


def edit_nodes(folder, edit):
    """Calls `edit` with the forward graph's nodes by name."""
    program = json.loads(members(folder)[GRAPH])
    edit({node["name"]: node for node in program["graph_module"]["graph"]["nodes"]})
    rewrite_record(folder, {GRAPH: json.dumps(program).encode()})

"""The files of a saved capture. The version counts changes to any of them."""

from inspector.io.source import Source

VERSION = 4

DUMP, BUFFER, INPUTS, GRAPH, PROGRAM = "model.etdp", "debug.bin", "inputs.pt", "model.graph", "model.pte"
# The members of model.graph, which is a zip file.
MANIFEST, WEIGHTS, RUN_TENSORS, TIMES = "inspector_capture", "weights", "run_tensors", "times"

SEARCH_STEP = r"\d+-\d+-taps"  # the name of a subfolder that a search makes


def is_capture(source: Source) -> bool:
    """The manifest is the first or the second member, so its name is among the first headers."""
    head = source.head(256)
    return head.startswith(b"PK") and MANIFEST.encode() in head

"""Vulkan times its steps on the host's clock, and each shader in the GPU's nanoseconds."""

import json
import re
import struct

from inspector.backends.backend import Backend, Meaning, as_written
from inspector.ir.arithmetic import Arithmetic


def _explain(name: str, metadata: bytes | None) -> Meaning:
    if name.startswith("ETVK_"):
        return as_written(name, metadata)
    # Not every identifier is JSON: an argument may be a bare -inf, and a blit's name has no quotes.
    if kernel := re.search(r'"kernel_name":\s*"([^"]*)"', name) or re.match(r"\{\s*(\w+),", name):
        dispatch, node = (re.search(rf'"{key}":\s*(\d+)', name) for key in ("dispatch_id", "delegate_node_id"))
        label = f"{kernel[1]} #{dispatch[1] if dispatch else ''}"
        return Meaning(label, kernel[1], "ns", _parsed(name), node[1] if node else None)
    # Releases 0.7 and 1.0 write <kernel>_<id>, with the workgroup sizes as metadata.
    sizes = struct.unpack("<6I", metadata) if metadata and len(metadata) == 24 else None
    parsed = {"global_workgroup": sizes[:3], "local_workgroup": sizes[3:]} if sizes else metadata
    return Meaning(name, re.sub(r"_\d+$", "", name), "ns", parsed)


def _parsed(identifier: str) -> object:
    try:
        return json.loads(identifier)
    except (ValueError, RecursionError):
        return identifier


# Vulkan leaves it to the driver whether a conversion rounds to the nearest or toward zero.
_ARITHMETIC = Arithmetic(narrow_type="float16", truncates=True)

BACKEND = Backend("VulkanBackend", r'^ETVK_|"kernel_name"', _explain, _ARITHMETIC, weight_key="[0-9a-f]{64}")

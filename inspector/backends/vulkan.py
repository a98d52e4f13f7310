"""Vulkan times its steps on the host's clock, and each shader in the GPU's nanoseconds."""

import json
import re
import struct

from inspector.backends.base import Backend, Meaning, as_written


def _explain(name: str, metadata: bytes | None) -> Meaning:
    if name.startswith("ETVK_"):
        return as_written(name, metadata)
    try:
        shader = json.loads(name)
        kernel = str(shader["kernel_name"])
        return Meaning(f"{kernel} #{shader.get('dispatch_id', '')}", kernel, "ns", shader)
    except (ValueError, LookupError, TypeError, RecursionError):
        # Releases 0.7 and 1.0 write <kernel>_<id>, with the workgroup sizes as metadata.
        sizes = struct.unpack("<6I", metadata) if metadata and len(metadata) == 24 else None
        parsed = {"global_workgroup": sizes[:3], "local_workgroup": sizes[3:]} if sizes else metadata
        return Meaning(name, re.sub(r"_\d+$", "", name), "ns", parsed)


BACKEND = Backend("VulkanBackend", r'^ETVK_|"kernel_name"', _explain)

"""Written events of backends for which we have no real dump."""

import json
import struct

import dump_builder as w


def inside(name, start, end, metadata=None):
    key = "delegateDebugIdInt" if isinstance(name, int) else "delegateDebugIdStr"
    return w.span(None, start, end, 0, **{key: name}, delegateDebugMetadata=metadata and list(metadata))


def call(*events):
    return w.dump(w.block(*events, w.span("DELEGATE_CALL", 0, 9000, 0), w.span("Method::execute", 0, 10_000)))


VULKAN = [
    inside("ETVK_COPY_INPUTS", 1000, 2000),
    inside("ETVK_EXECUTE", 500, 8000),
    inside(json.dumps({"kernel_name": "conv2d_pw", "operator_id": 1, "dispatch_id": 4}), 100, 3100),
    inside("add_float_7", 3100, 3600, struct.pack("<6I", 8, 8, 1, 4, 4, 1)),
]
QUALCOMM = [
    inside("RPC (execute) time (us)", 0, 7),
    inside("spill (bytes)", 0, 4096),
    inside("conv:OpId_7 (cycles)", 0, 50),
]

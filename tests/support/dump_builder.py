"""Writes dumps with the generated bindings, for the edges that no real capture has."""

import flatbuffers
from bindings import etdump_generated as wire


def table(kind, **fields):
    made = getattr(wire, f"{kind}T")()
    vars(made).update(fields)
    return made


def span(name, start, end, instruction=None, **fields):
    place = {"chainIndex": -1, "instructionId": 0} if instruction is None else {"instructionId": instruction}
    event = table("ProfileEvent", name=name, startTime=start, endTime=end, **place, **fields)
    return table("Event", profileEvent=event)


def tensor(scalar_type, sizes, strides, offset=0):
    return table("Tensor", scalarType=scalar_type, sizes=sizes, strides=strides, offset=offset)


def value(kind, instruction=None, **payload):
    place = {"chainIndex": 2**64 - 1, "instructionId": 0} if instruction is None else {"instructionId": instruction}
    entry = table("Value", val=getattr(wire.ValueType, kind), **payload)
    return table("Event", debugEvent=table("DebugEvent", debugEntry=entry, **place))


def allocation(allocator, size):
    return table("Event", allocationEvent=table("AllocationEvent", allocatorId=allocator, allocationSize=size))


def kernel(instruction, name, start, end):
    return [span(f"native_call_{name}", start, end, instruction), span("OPERATOR_CALL", start, end, instruction)]


def block(*events, name="Execute", **fields):
    return table("RunData", name=name, events=list(events), **fields)


def dump(*blocks, prefixed=True):
    return pack(table("ETDump", runData=list(blocks)), prefixed)


def pack(root, prefixed=True):
    builder = flatbuffers.Builder()
    (builder.FinishSizePrefixed if prefixed else builder.Finish)(root.Pack(builder), b"ED00")
    return bytes(builder.Output())


def unpack(path):
    """A real dump as objects, decoded by the flatbuffers package."""
    return wire.ETDumpT.InitFromObj(wire.ETDump.GetRootAs(path.read_bytes(), 4))

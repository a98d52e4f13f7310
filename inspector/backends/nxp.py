"""NXP's Neutron numbers its events, and times them on the NPU's own clock. The last is the cost of profiling."""

from inspector.backends.base import Backend, Meaning


def _explain(name: str, metadata: bytes | None) -> Meaning:
    function = metadata[0] if metadata and len(metadata) == 1 else None
    if function is None:
        return Meaning(name, name, "cycles", metadata)
    return Meaning(name, f"Neutron function {function}", "cycles", {"function": function})


BACKEND = Backend("NeutronBackend", explain=_explain, own_ids=1)

"""NXP's Neutron numbers its events, and times them on the NPU's own clock. The last is the cost of profiling."""

from inspector.backends.backend import Backend, Meaning

_UNIT = "NPU cycles"  # not the host's, so its clock rate does not turn them into time


def _explain(name: str, metadata: bytes | None) -> Meaning:
    if metadata is None or len(metadata) != 1:
        return Meaning(name, name, _UNIT, metadata)
    function = metadata[0]
    return Meaning(name, f"Neutron kernel {function}" if function else "profiling", _UNIT, {"function": function})


BACKEND = Backend("NeutronBackend", explain=_explain)

"""Ethos-U writes ordinary nested events in the host's cycles. The inner ones repeat the outer's name after a plus."""

from inspector.backends.backend import Backend, Meaning


def _explain(name: str, metadata: bytes | None) -> Meaning:
    return Meaning(name, name.removeprefix("+EthosUBackend::execute()").strip() or name, metadata=metadata)


BACKEND = Backend("EthosUBackend", r"^\+?EthosUBackend::", _explain)

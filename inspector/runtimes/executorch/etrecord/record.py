"""Reads an ETRecord of releases 0.4 to 1.6. Graphs are parsed, and tensors read, only on request."""

import base64
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from inspector.exceptions import InspectorError
from inspector.io.members import ZipMembers
from inspector.io.source import Source
from inspector.ir.graph import Graph, Values
from inspector.ir.recording import EDGE_GRAPH, EXPORTED_PROGRAM, StoredModel
from inspector.ir.unknown import Need, Unknown
from inspector.runtimes.executorch.etrecord.graph_json import lowered_modules, read_graph, read_number

MARKER = "ETRECORD_V0"
EDGE = "edge_dialect_exported_program"
EXPORTED = "exported_program"
_TRANSFORMED = "edge_after_transform"


@dataclass(frozen=True)
class Delegate:
    backend: str
    handles: tuple[int, ...]
    output_count: int | None  # not stored before release 1.0
    identifiers: dict[str, tuple[int, ...]]  # of the backend's own events, numbers as text -> their handles


@dataclass(frozen=True, eq=False)
class Method:
    """What the compiler noted about a method's instructions."""

    name: str
    kernels: dict[int, int | None]  # instruction -> debug handle
    delegates: dict[int, Delegate]
    program: str | None  # the member that holds its graph; before release 1.2 only one method has one


class Record:
    def __init__(self, source: Source) -> None:
        self.name = source.name
        self._source = source
        self._graphs: dict[str, Graph] = {}
        self._weights: dict[str, dict[str, Any]] = {}
        _check_kind(source)
        self._zip = ZipMembers(source, "copy the record again")
        self._members = self._zip.names
        if MARKER not in self._members and is_record(source):  # what opened was a zip file of weights inside it
            raise InspectorError(f"{self.name}: cut short, at {source.size:,} bytes; copy the record again")
        if MARKER not in self._members:
            raise InspectorError(
                f"{self.name}: a zip file, but not an ETRecord; give the file that ETRecord.save wrote"
            )
        if "debug_handle_map" not in self._members:
            raise InspectorError(f"{self.name}: has no debug handle map; save the record after to_executorch()")
        with self._parsing("its instruction maps"):
            self.methods = self._read_methods()
        if not self.methods:
            raise InspectorError(self.empty_map())

    def graph(self, method: Method) -> Graph:
        if method.program is None:
            raise InspectorError(self.graphless(method.name))
        return self.program_graph(method.program)

    def program_graph(self, program: str) -> Graph:
        if program not in self._graphs:
            with self._parsing(f"the graph in {program!r}"):
                handles = next((method.kernels for method in self.methods.values() if method.program == program), None)
                self._graphs[program] = read_graph(self._json(program), handles)
        return self._graphs[program]

    def other_programs(self) -> list[str]:
        """The program from before the edge dialect, and those that the user added."""
        programs = (name.removesuffix("_state_dict") for name in self._members if name.endswith("_state_dict"))
        return sorted(name for name in programs if not name.startswith((EDGE, _TRANSFORMED)))

    def earlier_programs(self, method: Method) -> dict[str, str]:
        """The members with a method's graphs before its last, oldest first."""
        is_main = method.name == "forward" or len(self.methods) == 1  # the exported program is of that one only
        members = {EXPORTED_PROGRAM: EXPORTED} if is_main else {}
        members[EDGE_GRAPH] = (method.program or "").replace(_TRANSFORMED, EDGE)
        return {name: member for name, member in members.items() if member in self._members - {method.program}}

    def program_named(self, label: str, method: Method | None) -> str:
        """The member that holds a graph, whose `label` may leave out the method."""
        names = (f"{label}/{method.name if method else 'forward'}", f"{label}/forward", label)
        if found := next((name for name in names if f"{name}_state_dict" in self._members), None):
            return found
        known = sorted(name.removesuffix("_state_dict") for name in self._members if name.endswith("_state_dict"))
        raise InspectorError(f"{self.name}: has no graph {label!r}; choose from {', '.join(known)}")

    def empty_map(self) -> str:
        return (
            f"{self.name}: its debug handle map is empty, so no instruction can be tied to a node; "
            "export with generate_etrecord=True, and save the record of the program that to_executorch() returns"
        )

    def graphless(self, method: str) -> str:
        return f"{self.name}: has no graph of method {method!r}; ExecuTorch 1.2 and later record every method"

    def weights(self, program: str) -> dict[str, Any]:
        """Parameters, buffers and constants, by their keys in the graph's placeholders."""
        self.check_unchanged()
        if program not in self._weights:
            parts = [self._zip.tensors(f"{program}_{part}") for part in ("constants", "state_dict")]
            if program in self._graphs and self._graphs[program].delegate_calls:
                parts += self._delegates_weights(program)
            self._weights[program] = {
                key: value for part in parts if isinstance(part, dict) for key, value in part.items()
            }
        return self._weights[program]

    def check_unchanged(self) -> None:
        """The weights are mapped from the file, and would change with it."""
        self._source.check_unchanged()

    def placeholder_values(self, program: str, graph: Graph) -> Values:
        """The weights again, by the graph's names for them."""
        import torch

        weights, found = self.weights(program), Values()
        for placeholder in graph.placeholders:
            if placeholder.kind == "opaque":
                found[placeholder.name] = Unknown(f"no reference for the object {placeholder.name}", Need.REFERENCE)
            elif placeholder.kind == "weight":
                if not torch.is_tensor(weight := weights.get(placeholder.key or "")):
                    raise InspectorError(
                        f"{self.name}: lacks the weight {placeholder.key!r}; save the record again, whole"
                    )
                is_plain = not weight.is_meta and weight.layout == torch.strided
                found[placeholder.name] = (
                    weight.detach() if is_plain else Unknown(f"the record has no values for {placeholder.key}")
                )
        return found

    def stored_model(self, program: str) -> StoredModel:
        graph = partial(self.program_graph, program)
        return StoredModel(graph, partial(self.weights, program), lambda: self.placeholder_values(program, graph()))

    def recorded_inputs(self, method: Method, graph: Graph) -> Values | None:
        from inspector.ir.inputs import bind

        for sample in self._sample_inputs(method):
            with suppress(ValueError):  # they may be another method's
                return bind(graph, sample)
        return None

    def _sample_inputs(self, method: Method) -> Iterator[Any]:
        """The inputs that the record offers for a method, the likeliest first."""
        members = [f"{method.program}_example_inputs", f"{EDGE}/{method.name}_example_inputs"]
        if method.name == "forward" or len(self.methods) == 1:
            members.insert(0, "representative_inputs")
        for member in dict.fromkeys(members):
            if (inputs := self._zip.copied_tensors(member)) is not None:
                yield inputs

    def reference_outputs(self, method: Method) -> list[Any]:
        """A bundled program's expected outputs, one entry a test case."""
        stored = self._zip.copied_tensors("reference_outputs")
        if isinstance(stored, dict):
            stored = stored.get(method.name, stored.get("forward") if len(self.methods) == 1 else None)
        elif stored is not None and (method.name == "forward" or len(self.methods) == 1):
            stored = [stored]  # given by the caller, as the outputs of one case
        else:
            stored = None
        return list(stored) if isinstance(stored, list | tuple) else [] if stored is None else [stored]

    def _delegates_weights(self, program: str) -> Iterator[Any]:
        """A delegate takes its weights with it, into the text of its node."""
        from inspector.io.pickles import load_tensors

        with self._parsing(f"the weights of the delegates in {program!r}"):
            for label, lowered in lowered_modules(self._json(program)):
                for part in ("original_constants", "original_state_dict"):
                    if data := base64.b64decode(lowered.get(part) or ""):
                        yield load_tensors(data, f"{self.name}: {label} of {program}")

    def _read_methods(self) -> dict[str, Method]:
        handle_maps, delegate_maps, output_counts = (
            (self._json(member) if member in self._members else None) or {}
            for member in ("debug_handle_map", "delegate_map", "instruction_id_to_num_outs_map")
        )
        methods = {}
        for name, handles in handle_maps.items():
            backends, counts = delegate_maps.get(name) or {}, output_counts.get(name) or {}
            delegates = {
                read_number(index): Delegate(
                    backend=str(backend["name"]),
                    handles=tuple(int(handle) for handle in handles.get(index) or () if handle is not None),
                    output_count=int(counts[index]) if index in counts else None,
                    identifiers={
                        key: tuple(map(int, found if isinstance(found, list) else [found]))
                        for key, found in (backend.get("delegate_map") or {}).items()
                        if found is not None
                    },
                )
                for index, backend in backends.items()
            }
            kernels = {
                read_number(index): None if handle is None else read_number(handle)
                for index, handle in handles.items()
                if index not in backends
            }
            methods[name] = Method(name, kernels, delegates, self._program(name, lone=len(handle_maps) == 1))
        return methods

    def _program(self, method: str, lone: bool) -> str | None:
        # A lone method's graph is filed under "forward" whatever its name. Where passes changed the
        # graph, the changed one is what the instructions came from.
        names = [method, "forward"] if lone else [method]
        members = [f"{stage}/{name}" for stage in (_TRANSFORMED, EDGE) for name in names]
        if "forward" in names:
            members.append(EDGE)
        return next((member for member in members if member in self._members), None)

    def _json(self, member: str) -> Any:
        return json.loads(self._zip.read(member))

    @contextmanager
    def _parsing(self, what: str) -> Iterator[None]:
        try:
            yield
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError) as error:
            raise InspectorError(
                f"{self.name}: cannot read {what} ({type(error).__name__}: {error}); "
                "save the record again with ExecuTorch 0.4 to 1.6"
            ) from None


def is_record(source: Source) -> bool:
    """The marker is a record's first member, so its name is in the first header."""
    head = source.head(64)
    return head.startswith(b"PK") and MARKER.encode() in head


def _check_kind(source: Source) -> None:
    head = source.head(12)
    if not head:
        raise InspectorError(f"{source.name}: the file is empty; save the record again")
    if not b"PK".startswith(head[:2]):
        raise InspectorError(f"{source.name}: not an ETRecord (not a zip file); give the file that ETRecord.save wrote")

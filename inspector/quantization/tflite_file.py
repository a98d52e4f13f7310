"""A float model as a .tflite file."""

import os
from dataclasses import replace
from typing import Any

from inspector.exceptions import InspectorError, option
from inspector.ir.graph import Graph, Values, references
from inspector.quantization.float_file import FloatFile, other_borders
from inspector.quantization.twins import Side, Swap
from inspector.replay.tflite import evaluate
from inspector.tflite.files import listed, read_content, text, unpack
from inspector.tflite.graph import read_graph
from inspector.tflite.signatures import Signature, signatures, spec_of

_KEEPING = """\
]
for name in float_tensors:
    quantizer.update_quantization_recipe(f"^{re.escape(name)};$", "*", algorithm_key="no_quantize")"""


class TfliteFile(FloatFile):
    def __init__(self, given: Any, captured: Graph, capture_name: str) -> None:
        if not isinstance(given, bytes | str | os.PathLike):
            raise InspectorError(
                f"{capture_name}: this needs the float model that it was made from; "
                f"give that .tflite file with {option('float_model')}"
            )
        content, self.name = read_content(given)
        self.content = unpack(content, self.name)
        candidates = [self._in_terms_of(captured, signature) for signature in signatures(self.content)]
        graphs = {one.subgraph: (one, read_graph(self.content, one, self.name, runs=1)) for one in candidates if one}
        if not graphs:
            raise other_borders(capture_name)
        shared = {at: len(read.graph.producers.keys() & captured.producers.keys()) for at, (_, read) in graphs.items()}
        self._signature, self._read = graphs[max(shared, key=shared.__getitem__)]
        self.inputs = self._signature.declared(self.content, self.name)

    def side(self, runs: list[Values], others: list[Values] | None) -> Side:
        return Side(self._read.graph, self._read.weights, evaluate)

    def code_to_keep(self, swaps: list[Swap]) -> str:
        """For ai-edge-quantizer, which knows an operator by the name of its result."""
        tensors = self.content.subgraphs[self._signature.subgraph].tensors
        names = (text(tensors[self._read.tensors[swap.main.outputs[0]]].name) for swap in swaps)
        return "\n".join(["import re", "", "float_tensors = [", *(f"    {name!r}," for name in names), _KEEPING])

    def _in_terms_of(self, captured: Graph, signature: Signature) -> Signature | None:
        """None if it takes or returns other tensors. Where only those have names, a quantizer may have changed them."""
        inputs, outputs = captured.inputs, list(references(list(captured.results)))
        has_as_many = (len(signature.inputs), len(signature.outputs)) == (len(inputs), len(outputs))
        if signature.key is None and has_as_many and {*signature.inputs, *signature.outputs} != {*inputs, *outputs}:
            signature = replace(signature, inputs=inputs, outputs=outputs)
        if set(signature.inputs) != set(inputs) or set(signature.outputs) != set(outputs):
            return None
        subgraph = self.content.subgraphs[signature.subgraph]
        borders = zip(
            [*signature.inputs, *signature.outputs], listed(subgraph.inputs) + listed(subgraph.outputs), strict=True
        )
        shapes = ((spec_of(subgraph.tensors[index]).shape, captured.specs[name].shape) for name, index in borders)
        return signature if all(_sizes(ours) == _sizes(theirs) for ours, theirs in shapes) else None


def _sizes(shape: tuple[int | str, ...]) -> list[int | None]:
    return [size if isinstance(size, int) else None for size in shape]

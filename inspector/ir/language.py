"""Recognises a language model's method by its graph: which input has the tokens, and which result the logits."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from inspector.ir.graph import Graph, Ref, references

_INDEX_TYPES = ("int32", "int64")


@dataclass(frozen=True)
class LanguageModel:
    sequence: str  # the input with the tokens, or with their embeddings
    length: int | str  # how many it has; if that is dynamic, the size's expression
    position: str | None  # the input whose first element says where in the text they start
    output: int  # which of the results has the logits, or the chosen tokens
    has_cache: bool  # so that a run goes on from the one before


class Generated(NamedTuple):
    """One step of a model's own `generate`, as two vectors over the vocabulary."""

    logits: Any
    bias: Any  # what it adds to them before it chooses, such as -inf for a token that it suppresses


def language_model(graph: Graph | None) -> LanguageModel | None:
    """One that looks tokens up and scores the same vocabulary, or that attends to a cache."""
    if graph is None:
        return None
    results = {
        index: graph.specs[result.name]
        for index, result in enumerate(graph.results)
        if isinstance(result, Ref) and result.name in graph.specs and result.name not in graph.writes.values()
    }
    looked_up = dict(_embedded_inputs(graph))
    scored = [
        (name, index)
        for name, rows in looked_up.items()
        for index, spec in results.items()
        if spec.shape[-1:] == (rows,) and spec.dtype not in _INDEX_TYPES
    ]
    if not scored and graph.state and any(node.info.is_attention or node.info.is_softmax for node in graph.walk()):
        embeddings = [name for name in graph.inputs if name in graph.specs and len(graph.specs[name].shape) == 3]
        scored = [(name, index) for name in (*looked_up, *embeddings) for index in results]
    if not scored:
        return None
    sequence, output = min(scored, key=lambda pair: "pos" in pair[0])
    position, shape = _position(graph, sequence), graph.specs[sequence].shape
    return LanguageModel(sequence, (1, *shape[:2])[-1], position, output, bool(graph.state or position))


def _embedded_inputs(graph: Graph) -> Iterator[tuple[str, int | str]]:
    """Each input that indexes an embedding, with the rows of that table."""
    for node in graph.walk():
        if node.info.looked_up and node.inputs and node.inputs[0] in graph.specs:
            name = next(references(node.argument(node.info.looked_up)), "")
            while (maker := graph.producers.get(name)) and maker.info.is_exact and maker.inputs:
                name = maker.inputs[0]
            if name in graph.inputs and name in graph.specs:
                yield name, (*graph.specs[node.inputs[0]].shape, 0)[0]


def _position(graph: Graph, sequence: str) -> str | None:
    """An integer input that is named so, or else one that is a number or a vector. A mask has two dimensions."""
    specs = {name: graph.specs.get(name) for name in graph.inputs if name != sequence}
    ranks = {
        name: len(spec.shape) if spec else 0 for name, spec in specs.items() if not spec or spec.dtype in _INDEX_TYPES
    }
    named = [name for name in ranks if "pos" in name]
    return next(iter(named or [name for name, rank in ranks.items() if rank < 2]), None)

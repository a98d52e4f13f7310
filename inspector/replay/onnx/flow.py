"""If, Loop and Scan."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import torch

from inspector.ir.graph import Graph, Node
from inspector.ir.unknown import Unknown
from inspector.onnx.nodes import CAPTURED, attributes, slots

Run = Callable[[Graph, Sequence[Any]], list[Any]]  # a subgraph, on its own inputs


def follow(node: Node, arguments: dict[str, Any], call: Run) -> list[Any]:
    """`arguments` are the node's, with values in place of names."""

    def run(body: Graph, inputs: Sequence[Any]) -> list[Any]:
        results = call(body, [*inputs, *arguments[CAPTURED]])
        if unknown := next((result for result in results if isinstance(result, Unknown)), None):
            raise _UnknownResultError(unknown)
        return results

    inputs = [value for name, value in arguments.items() if name.isdecimal()]
    try:
        results = FLOWS[node.op](run, *inputs, **attributes(node))
    except _UnknownResultError as error:
        return [error.args[0]] * len(node.outputs)
    return [results[slot] for slot in slots(node)]


class _UnknownResultError(Exception):
    """It carries the Unknown."""


def _if(run: Run, condition: torch.Tensor, *, then_branch: Graph, else_branch: Graph) -> list[Any]:
    return run(then_branch if condition else else_branch, [])


def _loop(run: Run, most: Any = None, condition: Any = None, *carried: Any, body: Graph) -> list[Any]:
    state, passes = list(carried), []
    goes_on = torch.tensor(True) if condition is None else condition
    for number in count() if most is None else range(int(most)):
        if not goes_on:
            break
        goes_on, *results = run(body, [torch.tensor(number), goes_on, *state])
        state = results[: len(state)]
        passes.append(results[len(state) :])
    if not passes:
        return [*state, *[Unknown("the loop ran no pass")] * len(body.results)]
    return [*state, *map(torch.stack, zip(*passes, strict=True))]


def _scan(
    run: Run,
    *inputs: Any,
    body: Graph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Any]:
    state, sequences, passes = list(inputs[:-num_scan_inputs]), [], []
    for index, tensor in enumerate(inputs[-num_scan_inputs:]):
        sequences.append(tensor.unbind(_entry(scan_input_axes, index))[:: _step(scan_input_directions, index)])
    for slices in zip(*sequences, strict=True):
        results = run(body, [*state, *slices])
        state = results[: len(state)]
        passes.append(results[len(state) :])
    for index, slices in enumerate(zip(*passes, strict=True)):
        state.append(torch.stack(slices[:: _step(scan_output_directions, index)], _entry(scan_output_axes, index)))
    return state


def _entry(numbers: Sequence[int], index: int) -> int:
    return numbers[index] if numbers else 0


def _step(directions: Sequence[int], index: int) -> int:
    return -1 if _entry(directions, index) else 1


FLOWS: dict[str, Callable[..., list[Any]]] = {"If": _if, "Loop": _loop, "Scan": _scan}

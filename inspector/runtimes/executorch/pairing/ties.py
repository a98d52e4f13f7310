"""Uses values to break the last tie: look-alike outputs under one debug handle, which lowering may reorder.

Each is recomputed from the device's own inputs, so a fault upstream cannot mislead it, and is moved only to a
tensor that it matches almost exactly. A faulty output matches none, and stays where structure put it.
Where structure could only guess, an output that its value does not confirm is left unpaired.
"""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch

from inspector.ir.graph import Evaluate, Node, Values
from inspector.numerics.metrics import measure
from inspector.replay.interpreter import Computed, replay
from inspector.runtimes.executorch.etdump.buffer import DebugBuffer
from inspector.runtimes.executorch.etdump.runs import Step
from inspector.runtimes.executorch.pairing.links import InstructionMap
from inspector.runtimes.executorch.pairing.slots import Slot, output_slots

# Relative errors. Sound float32 kernels stay under the first, so such a pairing needs no second look.
_SAME = 1e-5
# Sound quantized and float16 delegates stay under this (`make margins`), while unrelated tensors are about 1.4 apart.
_NEAR = 0.03
# How many times nearer another tensor must be. With that, a tensor at `_NEAR` only displaces one over 0.6 away.
_CLEARLY = 20


def break_ties(
    pairing: InstructionMap, steps: list[Step], buffer: DebugBuffer, given: Values, evaluate: Evaluate
) -> InstructionMap:
    if not pairing.method.delegates:
        return pairing  # nothing was reordered
    top_level = set(pairing.graph.nodes)
    slots = [slot for slot in output_slots(pairing, steps) if slot.step.iteration == 0 and slot.tensor]
    slots = [slot for slot in slots if slot.node in top_level]
    ties = _Ties(pairing, [slot for slot in slots if slot.node and not slot.node.implicit], buffer, evaluate)
    # A move can change the inputs of a node already passed, so go round until nothing moves.
    for _ in range(4):
        if not ties.settle(given):
            break
    return ties.pairing()


class _Ties:
    def __init__(self, pairing: InstructionMap, slots: list[Slot], buffer: DebugBuffer, evaluate: Evaluate) -> None:
        self._pairing, self._buffer, self._evaluate = pairing, buffer, evaluate
        self._places = {slot.value: slot for slot in slots if slot.value}
        groups: dict[object, list[str]] = defaultdict(list)
        for name, slot in self._places.items():
            if slot.node and slot.tensor and (slot.is_delegate or slot.output == 0):
                kin = None if slot.is_delegate else (slot.node.op, len(slot.node.outputs))
                handle = slot.node.handle if slot.is_delegate else pairing.method.kernels.get(slot.step.instruction)
                groups[handle, kin, slot.tensor.dtype, slot.tensor.shape].append(name)
        self._guessed = {name for name, slot in self._places.items() if slot.link and not slot.link.certain}
        self._rivals = {name: [name] for name in self._guessed}
        self._rivals |= {name: names for names in groups.values() if len(names) > 1 for name in names}
        self._confirmed: set[str] = set()
        self._moved = False

    def settle(self, given: Values) -> bool:
        graph = self._pairing.graph
        self._moved = False
        needed = graph.upstream(self._rivals.keys() - self._confirmed, stop=set(filter(self._is_trusted, self._places)))
        top_level = set(graph.nodes)
        nodes = [node for node in needed if node in top_level]
        replay(graph, given, self._on_devices_inputs, nodes=nodes, on_node=self._place_results)
        return self._moved

    def pairing(self) -> InstructionMap:
        links = dict(self._pairing.links)
        renamed: dict[int, dict[str | None, str]] = defaultdict(dict)
        for name, slot in self._places.items():
            if name != slot.value:
                renamed[slot.step.instruction][slot.value] = name
        kernels = {name: link for link in links.values() if link.backend is None for name in link.outputs}
        by_outputs = {link.outputs: link for link in links.values()}
        for instruction, names in renamed.items():
            link = links[instruction]
            if link.backend is None:
                links[instruction] = replace(kernels[next(iter(names.values()))], certain=link.certain)
            else:
                outputs = tuple(names.get(name, name) for name in link.outputs)
                twin = by_outputs.get(outputs)  # two delegates may have had each other's nodes
                links[instruction] = replace(link, outputs=outputs, nodes=(twin or link).nodes)
        for instruction, link in self._pairing.links.items():
            if not link.certain:
                outputs = tuple(name if self._is_trusted(name) else None for name in links[instruction].outputs)
                links[instruction] = replace(links[instruction], outputs=outputs, certain=False)
        return replace(self._pairing, links=links)

    def _is_trusted(self, name: str | None) -> bool:
        return name in self._places and (name in self._confirmed or name not in self._guessed)

    def _on_devices_inputs(self, node: Node, values: Values) -> list[Any]:
        logged = {name: self._read(name) for name in node.inputs if self._is_trusted(name)}
        return self._evaluate(node, {name: values.get(name) for name in node.inputs} | logged)

    def _place_results(self, computed: Computed) -> None:
        for name, result in computed.results.items():
            if name in self._rivals and name not in self._confirmed and torch.is_tensor(result):
                self._place(name, result)

    def _place(self, name: str, result: torch.Tensor) -> None:
        own = self._distance(name, result)
        if own > _SAME:
            distances = {
                rival: self._distance(rival, result) for rival in self._rivals[name] if rival not in self._confirmed
            }
            nearest = min(distances, key=distances.__getitem__)
            if distances[nearest] > min(_NEAR, own / _CLEARLY):
                return
            producers = self._pairing.graph.producers
            whole = not self._places[name].is_delegate  # a kernel's outputs move together
            ours, theirs = ((producers[value].outputs if whole else (value,)) for value in (name, nearest))
            for one, other in zip(ours, theirs, strict=True):
                if one in self._places and other in self._places:
                    self._places[one], self._places[other] = self._places[other], self._places[one]
            self._moved = True
        self._confirmed.add(name)

    def _distance(self, name: str, result: torch.Tensor) -> float:
        logged = self._read(name)
        if logged.shape != result.shape:
            return float("inf")
        metrics = measure(logged, result)
        if metrics.nonfinite and metrics.mismatches and not torch.equal(logged.isfinite(), result.isfinite()):
            return float("inf")
        return metrics.rel_l2 if metrics.max_abs > 0 else 0.0

    def _read(self, name: str) -> torch.Tensor:
        tensor = self._places[name].tensor
        assert tensor is not None
        return self._buffer.read(tensor)

"""Small graphs and traces, built by hand, with no runtime's files behind them."""

import math
from dataclasses import replace

import torch

from inspector.accuracy.judging.judge import judge_run
from inspector.accuracy.judging.policy import Policy
from inspector.accuracy.stages.hypotheses import other_stages
from inspector.aten.facts import described
from inspector.backends.registry import arithmetic_of
from inspector.ir.graph import COND, MAP, SCAN, Graph, Node, Origin, Placeholder, Ref, TensorSpec
from inspector.ir.recording import Recording, Run
from inspector.ir.trace import CPU, DELEGATE, KERNEL, Observation, StoredTensor, Trace
from inspector.ir.units import Clock
from inspector.numerics.names import dtype_name
from inspector.replay.interpreter import AtenOracle, replay


def node(name, op, module=None, **arguments):
    """Its one output goes by its name. An argument that is a string is another value of the graph."""
    arguments = tuple((key, _argument(value)) for key, value in arguments.items())
    return described(Node(name, op if op.count(".") == 2 else f"aten.{op}", arguments, (name,), origin=Origin(module)))


def _argument(value):
    if isinstance(value, list):
        return list(map(_argument, value))
    return Ref(value) if isinstance(value, str) else value


def _body(scope, operands, nodes):
    """Its nodes read each of the operands as "<scope>.<operand>". It returns its last value."""
    placeholders = tuple(Placeholder(f"{scope}.{name}", "input") for name in operands)
    return Graph(placeholders, tuple(nodes), (Ref(nodes[-1].name),))


def cond(name, predicate, then, otherwise, operands):
    """The branches' scopes are "then" and "else"."""
    branches = _body("then", operands, then), _body("else", operands, otherwise)
    arguments = Ref(predicate), *branches, list(map(Ref, operands))
    return described(Node(name, COND, tuple(("", value) for value in arguments), (name,)))


def loop(name, nodes, sequence, operands, carried=None):
    """A map or, with a `carried` value, a scan that gives the last of those. The scope is "body"."""
    first = [carried] if carried else []
    groups = [first, [sequence], operands] if carried else [[sequence], operands]
    arguments = _body("body", [*first, sequence, *operands], nodes), *(list(map(Ref, group)) for group in groups)
    return described(Node(name, SCAN if carried else MAP, tuple(("", value) for value in arguments), (name,)))


def stored(tensor):
    return StoredTensor(dtype_name(tensor.dtype), tuple(tensor.shape), tensor.clone)


def _graph(nodes, inputs, weights, results):
    """With the values that it starts from."""
    given = (weights or {}) | inputs
    placeholders = tuple(
        Placeholder(name, "input") if name in inputs else Placeholder(name, "weight", name) for name in given
    )
    values = replay(Graph(placeholders, tuple(nodes)), given, keep=[one.name for one in nodes])
    specs = {name: TensorSpec(dtype_name(value.dtype), tuple(value.shape)) for name, value in values.items()}
    return Graph(placeholders, tuple(nodes), tuple(map(Ref, results)), specs), given


def trace(nodes, inputs, device, weights=None, backend=None):
    """`device` has the logged values. With a `backend`, all nodes are one delegate. The last value is returned."""
    graph, given = _graph(nodes, inputs, weights, [nodes[-1].name])
    observations = [
        Observation(
            *(instruction, 0, 0, DELEGATE if backend else KERNEL, stored(tensor)),
            op=graph.by_name[name].op,
            backend=backend or CPU,
            value=name,
            node=graph.by_name[name],
            nodes=graph.nodes if backend else (graph.by_name[name],),
        )
        for instruction, (name, tensor) in enumerate(device.items())
    ]
    return Trace(
        graph=graph,
        given=given,
        observations=observations,
        outputs=[stored(device[nodes[-1].name])],
        backends=dict.fromkeys(nodes, backend) if backend else {},
        oracle=AtenOracle(),
        arithmetic=arithmetic_of([backend] if backend else []),
    )


def own_trace(nodes, inputs, weights=None, taps=None, faults=None, results=None, backend="target"):
    """As we make it of a target that applies `faults` to those values. By default every node is tapped."""
    graph, given = _graph(nodes, inputs, weights, results or [nodes[-1].name])
    names, faults = [one.name for one in nodes], faults or {}

    def plant(computed):
        return {name: faults[name](value) for name, value in computed.results.items() if name in faults}

    device = replay(graph, given, keep=names, on_node=plant)
    taps = names if taps is None else taps
    observations = [
        Observation(
            *(instruction, 0, 0, DELEGATE, stored(device[name])),
            op=graph.by_name[name].op,
            backend=backend,
            origin=graph.by_name[name].origin,
            value=name,
            node=graph.by_name[name],
            nodes=tuple(graph.upstream([name], stop=taps)),
        )
        for instruction, name in enumerate(taps)
    ]
    return Trace(
        graph=graph,
        given=given,
        offered=inputs,
        observations=observations,
        outputs=[stored(device[result.name]) for result in graph.results],
        backends=dict.fromkeys(graph.walk(), backend),
        oracle=AtenOracle(),
        arithmetic=arithmetic_of([backend]),
        is_own=True,
    )


class OwnRecording(Recording):
    """One trace a run."""

    has_graph = has_tensors = is_own = True

    def __init__(self, *traces, stored_outputs=None):
        super().__init__({"dump": "by hand"}, Clock("ns"))
        self._traces = [replace(one, run=number) for number, one in enumerate(traces)]
        self._cases = [stored_outputs] if stored_outputs else []

    @property
    def runs(self):
        return [
            Run(
                *(one.run, one.method, one.complete, math.nan, math.nan, len(one.observations), len(one.observations)),
                has_values=bool(one.observations or one.outputs),
                test_case=0,
                resets_state=False,
                times_modules=False,
                graph=one.graph if one.graph.nodes else None,
                backends=one.backends,
            )
            for one in self._traces
        ]

    def require_graph(self):
        pass

    def trace(self, run, *, graph=True, tensors=True):
        return self._traces[run]

    def outputs(self, run):
        return [output.read() for output in self._traces[run].outputs]

    def test_cases(self, run):
        return self._cases, None


def check(nodes, inputs, output, allowed=None, **options):
    """The judge's check of the last node, given what the device made of it."""
    run = trace(nodes, inputs, {nodes[-1].name: output}, **options)
    (found,) = checks(run, allowed).values()
    return found


def checks(run, allowed=None):
    return judge_run(run, Policy.stated(allowed, None), stages=other_stages(run)).checks


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))

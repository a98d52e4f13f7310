"""Small graphs and traces, built by hand, with no runtime's files behind them."""

import torch

from inspector.accuracy.judging.judge import Judge
from inspector.accuracy.judging.policy import Policy
from inspector.ir.graph import Graph, Node, Placeholder, Ref, TensorSpec
from inspector.ir.trace import CPU, DELEGATE, KERNEL, Observation, StoredTensor, Trace
from inspector.numerics.names import dtype_name
from inspector.replay.interpreter import Replay


def node(name, op, **arguments):
    """Its one output goes by its name. An argument that is a string is another value of the graph."""
    arguments = tuple((key, Ref(value) if isinstance(value, str) else value) for key, value in arguments.items())
    return Node(name, op if op.count(".") == 2 else f"aten.{op}", arguments, (name,))


def stored(tensor):
    return StoredTensor(dtype_name(tensor.dtype), tuple(tensor.shape), tensor.clone)


def trace(nodes, inputs, device, weights=None, backend=None):
    """`device` has the logged values. With a `backend`, all nodes are one delegate. The last value is returned."""
    given = (weights or {}) | inputs
    placeholders = tuple(Placeholder(name, "input" if name in inputs else "weight") for name in given)
    values = Replay(Graph(placeholders, tuple(nodes)), given, keep=[one.name for one in nodes]).finish()
    specs = {name: TensorSpec(dtype_name(value.dtype), tuple(value.shape)) for name, value in values.items()}
    graph = Graph(placeholders, tuple(nodes), (Ref(nodes[-1].name),), specs)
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
    )


def check(nodes, inputs, output, allowed=None, **options):
    """The judge's check of the last node, given what the device made of it."""
    run = trace(nodes, inputs, {nodes[-1].name: output}, **options)
    ((_, found, _),) = Judge(run, Policy.stated(allowed, None))
    return found


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))

"""Targets with a fault of their own: they change one layer of the program that they are handed, and then run it.

The model and the capture's graph stay sound. Each fault has the places where it can be, and a way to plant it.
"""

import torch

aten = torch.ops.aten
QUANTIZED = ("quantize_per_tensor", "dequantize_per_tensor")


def family(node):
    return getattr(node.target, "__name__", "").partition(".")[0].removesuffix("_")


def module_of(node):
    return list(node.meta["nn_module_stack"].values())[-1][0]


def stored(program, node):
    """The parameter or buffer behind an argument, if there is one."""
    while isinstance(node, torch.fx.Node) and family(node).startswith("dequantize"):
        node = node.args[0]
    keys = program.graph_signature.inputs_to_parameters | program.graph_signature.inputs_to_buffers
    return program.state_dict.get(keys.get(getattr(node, "name", None)))


def weighted(program):
    layers = [node for node in program.graph.nodes if family(node) in ("conv1d", "conv2d", "linear")]
    return [node for node in layers if stored(program, node.args[1]) is not None]


def after(node):
    """The node with the batch norm and the quantizers that follow it."""
    chain = [node]
    for user in node.users:
        if "batch_norm" in family(user) or family(user) in ("getitem", "dropout", *QUANTIZED):
            chain += after(user)
    return chain


def is_fusable(node):
    """Into the one element-wise operator that reads it."""
    chain = after(node)
    readers = {user for link in chain for user in link.users} - set(chain)
    return len(readers) == 1 and family(readers.pop()) in ("add", "mul", "gelu", "silu", "sigmoid", "hardswish", "tanh")


def mispack(program, node):
    """The last quarter of the output channels read their weights one place late."""
    weight = stored(program, node.args[1])
    tile = weight[-max(len(weight) // 4, 1) :]
    tile.copy_(tile.flatten(1).roll(1, 1).reshape(tile.shape))


def biased(program):
    norms = [node for node in program.graph.nodes if "batch_norm" in family(node)]
    layers = [node for node in weighted(program) + norms if len(node.args) > 2]
    return [node for node in layers if (bias := stored(program, node.args[2])) is not None and bias.any()]


def drop_bias(program, node):
    stored(program, node.args[2]).zero_()


def drop_clamp(program, node):
    node.target, node.args = aten.hardtanh.default, (node.args[0], -6e4, 6e4)


def padded(program):
    return [node for node in weighted(program) if family(node) == "conv2d" and len(node.args) > 4 and any(node.args[4])]


def mispad(program, node):
    """Pads with a half in place of zero."""
    source, (rows, columns) = node.args[0], node.args[4]
    calls = [(aten.constant_pad_nd.default, ([columns, columns, rows, rows], 0.5))]
    if family(source).startswith("dequantize"):
        calls += [(source.args[0].target, source.args[1:]), (source.target, source.args[1:])]
    for target, arguments in calls:
        with program.graph.inserting_before(node):
            made = program.graph.call_function(target, (source, *arguments))
        made.meta = node.meta | {"val": target(source.meta["val"], *arguments)}
        source = made
    node.args = (source, *node.args[1:4], [0, 0], *node.args[5:])


def scale(program, node, factor=0.9):
    weight = stored(program, node.args[1])
    weight.copy_(weight * factor if weight.is_floating_point() else (weight * factor).round())


def scale_if_fused(program, node):
    """A layer whose result is an output cannot be fused with its reader."""
    if not any(user.op == "output" for link in after(node) for user in link.users):
        scale(program, node)


FAULTS = {
    "weight packing": (weighted, mispack),
    "dropped bias": (biased, drop_bias),
    "dropped clamp": (lambda program: [n for n in program.graph.nodes if family(n) in ("relu", "relu6")], drop_clamp),
    "wrong padding": (padded, mispad),
    "only when fused": (lambda program: list(filter(is_fusable, weighted(program))), scale_if_fused),
}


def planted(program, plant, name):
    """`name` is that of a node, or of a module with one. Nodes that work in place have other names once tapped."""
    named = [node for node in program.graph.nodes if node.name == name]
    in_module = (node for node in program.graph.nodes if node.meta.get("nn_module_stack") and module_of(node) == name)
    with torch.no_grad():
        plant(program, named[0] if named else next(in_module))
    program.graph_module.recompile()
    return program


def faulty(target, plant, name):
    return lambda program: target(planted(program, plant, name))

"""Small ONNX models in ONNX's text format, and targets that spoil them."""

import numpy as np
import onnx
from onnx import numpy_helper

import inspector

X = np.random.default_rng(0).normal(size=(2, 6, 32)).astype(np.float32)


def normal(*shape, seed=1):
    return (np.random.default_rng(seed).normal(size=shape) / np.sqrt(shape[0])).astype(np.float32)


def parsed(text, opset=17, **weights):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1, "local": 1]>'
    model = onnx.parser.parse_model(f"{header}\n{text}")
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(one), name) for name, one in weights.items())
    return model


def perceptron(layers=3):
    """Its nodes are named as torch's exporter names them."""
    lines, weights, value = [], {}, "x"
    for layer in range(layers):
        weights |= {f"w{layer}": normal(32, 32, seed=layer), f"b{layer}": normal(32, seed=10 + layer)}
        lines += [
            f'["/layers.{layer}/dense/MatMul"] p{layer} = MatMul({value}, w{layer})',
            f'["/layers.{layer}/dense/Add"] s{layer} = Add(p{layer}, b{layer})',
            f'["/layers.{layer}/act/Tanh"] t{layer} = Tanh(s{layer})',
        ]
        value = f"t{layer}"
    body = "\n".join(lines)
    return parsed(f"g (float[batch, tokens, 32] x) => (float[batch, tokens, 32] {value}) {{ {body} }}", **weights)


def saved(model, path, **options):
    onnx.save(model, path, **options)
    return path


def runtime():
    return inspector.targets.onnxruntime()


def editing(edit):
    """A target that edits the model, and hands it to ONNX Runtime."""

    def target(model):
        edit(model)
        return runtime()(model)

    return target


def scaling(name, factor=0.5):
    def edit(model):
        tensor = next(one for one in model.graph.initializer if one.name == name)
        weight = numpy_helper.to_array(tensor)
        tensor.CopyFrom(numpy_helper.from_array((weight * factor).astype(weight.dtype), name))

    return editing(edit)


def all_nodes(nodes):
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from all_nodes(attribute.g.node)


def swapping(old, new):
    """Every node of one type becomes one of another, wherever it is."""

    def edit(model):
        for owner in (model.graph, *model.functions):
            for node in all_nodes(owner.node):
                node.op_type = new if node.op_type == old else node.op_type

    return editing(edit)


def places(diagnosis):
    return diagnosis.findings[["op", "node"]].values.tolist()

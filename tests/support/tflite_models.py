"""Builds small .tflite models, runs them plainly, and plants faults in them."""

import flatbuffers
import numpy as np
from ai_edge_litert import interpreter
from ai_edge_litert import schema_py_generated as schema

OPERATORS = {number: name for name, number in vars(schema.BuiltinOperator).items() if name.isupper()}


def packed(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def unpacked(content):
    return schema.ModelT.InitFromPackedBuf(content, 0)


def op_of(model, operator):
    code = model.operatorCodes[operator.opcodeIndex]
    return OPERATORS[max(code.builtinCode, code.deprecatedBuiltinCode)]


def on_interpreter(content, resolver="BUILTIN_REF"):
    """A target that owes nothing to ours."""
    resolver = getattr(interpreter.OpResolverType, resolver)
    model = interpreter.Interpreter(model_content=content, experimental_op_resolver_type=resolver)
    model.allocate_tensors()

    def run(*arrays):
        for details, array in zip(model.get_input_details(), arrays, strict=True):
            model.set_tensor(details["index"], np.asarray(array))
        model.invoke()
        return [model.get_tensor(details["index"]) for details in model.get_output_details()]

    return run


def with_scaled_weights(content, result, factor):
    """Scales the weights of the operator that makes the tensor of this name."""
    model = unpacked(content)
    graph = model.subgraphs[0]
    makers = {int(operator.outputs[0]): operator for operator in graph.operators}
    index = next(one.inputs[1] for one in graph.operators if graph.tensors[one.outputs[0]].name == result.encode())
    while index in makers:  # it is stored in float16, or sparse
        index = makers[index].inputs[0]
    tensor = graph.tensors[index]
    dtype = {0: np.float32, 1: np.float16, 9: np.int8}[tensor.type]
    weights = model.buffers[tensor.buffer].data.view(dtype) * np.float32(factor)
    weights = weights.round().clip(-127, 127) if dtype is np.int8 else weights
    model.buffers.append(schema.BufferT(weights.astype(dtype).view(np.uint8)))
    tensor.buffer = len(model.buffers) - 1
    return packed(model)


class Builder:
    """Each method returns a tensor's index. `scale` is a scale, or a list of them, and a zero point."""

    def __init__(self, seed=0):
        self.model = schema.ModelT(3, [], [], buffers=[schema.BufferT()], signatureDefs=[])
        self.random = np.random.default_rng(seed)
        self.begin()

    def begin(self):
        self.graph = schema.SubGraphT([], [], [], [])
        self.model.subgraphs.append(self.graph)

    def tensor(self, name, shape, dtype="float32", scale=None):
        sizes = [abs(size) for size in shape]
        tensor = schema.TensorT(sizes, getattr(schema.TensorType, dtype.upper()), 0, name)
        tensor.shapeSignature = list(shape) if -1 in shape else None
        if scale:
            scales = np.atleast_1d(scale[0]).tolist()
            tensor.quantization = schema.QuantizationParametersT(scale=scales, zeroPoint=[scale[1]] * len(scales))
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def input(self, *arguments, **keywords):
        self.graph.inputs.append(self.tensor(*arguments, **keywords))
        return self.graph.inputs[-1]

    def constant(self, array, scale=None):
        array = np.int32(array) if isinstance(array, list | int) else array
        index = self.tensor(f"arith.constant{len(self.model.buffers)}", array.shape, array.dtype.name, scale)
        self.graph.tensors[index].buffer = len(self.model.buffers)
        self.model.buffers.append(schema.BufferT(np.frombuffer(array.tobytes(), np.uint8)))
        return index

    def weights(self, *shape):
        return np.float32(self.random.standard_normal(shape) / np.sqrt(np.prod(shape[1:])))

    def op(self, op, inputs, name, shape, dtype="float32", scale=None, options=None, version=1):
        number = getattr(schema.BuiltinOperator, op, schema.BuiltinOperator.CUSTOM)
        custom = op if number == schema.BuiltinOperator.CUSTOM else None
        self.model.operatorCodes.append(schema.OperatorCodeT(min(number, 127), custom, version, number))
        result = self.tensor(name, shape, dtype, scale)
        operator = schema.OperatorT(len(self.model.operatorCodes) - 1, list(inputs), [result])
        if options is not None:
            operator.builtinOptions = options
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, type(options).__name__.removesuffix("T"))
        self.graph.operators.append(operator)
        return result

    def returns(self, *outputs, signature=None):
        self.graph.outputs = list(outputs)
        if signature:
            names = (
                [schema.TensorMapT(f"{kind}_{at}", index) for at, index in enumerate(indices)]
                for kind, indices in (("args", self.graph.inputs), ("output", outputs))
            )
            self.model.signatureDefs.append(schema.SignatureDefT(*names, signature, len(self.model.subgraphs) - 1))
        return packed(self.model)

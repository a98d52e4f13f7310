"""Builds small .tflite models, runs them plainly, and plants faults in them."""

import flatbuffers
import numpy as np
from ai_edge_litert import interpreter
from ai_edge_litert import schema_py_generated as schema

OPERATORS = {number: name for name, number in vars(schema.BuiltinOperator).items() if name.isupper()}
IMAGE = np.random.default_rng(0).random((1, 12, 12, 3), dtype=np.float32)
NAMES = [f"net/{name}" for name in ("stem/Conv2D", "block/depthwise", "block/mix/Conv2D", "sum/add", "pool/Mean")]
HEAD = "net/head/MatMul"
STEP = 0.02  # of each quantized tensor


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


def network(form="float", signature="serving_default", builder=None, loud_row=0):
    """With `loud_row`, one weight of the 1x1 convolution is so large that 8 bits lose the others."""
    b = builder or Builder()
    is_static = form.startswith("int8")
    kind = {"dtype": "int8", "scale": (STEP, -3)} if is_static else {}

    def weights(array):
        step = float(np.abs(array).max() / 127)
        if form in ("float", "float16") or (
            form == "dynamic" and len(array) == 1
        ):  # which has no such depthwise kernel
            stored = b.constant(array.astype(np.float16 if form == "float16" else np.float32))
        else:
            stored = b.constant(np.int8((array / step).round()), (step, 0))
        if form in ("float16", "weights"):
            stored = b.op("DEQUANTIZE", [stored], f"tfl.dequantize{stored}", array.shape, version=3)
        bias = b.weights(array.shape[-1] if array.shape[0] == 1 else len(array)) / 10
        if is_static:
            return stored, b.constant(np.int32((bias / step / STEP).round()), (step * STEP, 0))
        return stored, b.constant(bias)

    x = b.input("image", IMAGE.shape, **(kind if form == "int8 borders" else {}))
    if form == "int8":
        x = b.op("QUANTIZE", [x], "tfl.quantize", IMAGE.shape, **kind)
    maps, relu = [1, 12, 12, 16], schema.ActivationFunctionType.RELU
    stem = b.op("CONV_2D", [x, *weights(b.weights(16, 3, 3, 3))], NAMES[0], maps, **kind, options=conv(relu))
    depthwise = schema.DepthwiseConv2DOptionsT(0, 1, 1, 1)
    y = b.op(
        "DEPTHWISE_CONV_2D", [stem, *weights(3 * b.weights(1, 3, 3, 16))], NAMES[1], maps, **kind, options=depthwise
    )
    mix = b.weights(16, 1, 1, 16)
    mix[0, 0, 0, 0] += loud_row
    y = b.op("CONV_2D", [y, *weights(mix)], NAMES[2], maps, **kind, options=conv(relu))
    y = b.op("ADD", [y, stem], NAMES[3], maps, **kind, options=schema.AddOptionsT())
    y = b.op("MEAN", [y, b.constant([1])], NAMES[4], [1, 12, 16], **kind, options=schema.ReducerOptionsT())
    head = schema.FullyConnectedOptionsT()
    y = b.op("FULLY_CONNECTED", [y, *weights(b.weights(32, 16))], HEAD, [12, 32], **kind, options=head)
    if form == "int8":
        y = b.op("DEQUANTIZE", [y], "Identity", [12, 32], version=2)
    return b.returns(y, signature=signature)


def conv(activation):
    return schema.Conv2DOptionsT(0, 1, 1, activation)


def image_for(form):
    return np.int8((IMAGE / STEP).round() - 3) if form == "int8 borders" else IMAGE

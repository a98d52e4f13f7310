"""Our references for ONNX's and ONNX Runtime's operators, against the runtime. benchmarks/onnx_nodes.py has more."""

import numpy as np
import onnx
import pytest
from onnx import helper
from onnx_models import normal, runtime

import inspector

SEEDS = iter(range(10_000))
MS = "com.microsoft."


def f(*shape):
    return normal(*shape, seed=next(SEEDS)) * np.float32(shape[0] ** 0.5 / 2)


def u(*shape):
    return np.random.default_rng(next(SEEDS)).integers(0, 256, shape, np.uint8)


def i(*values):
    return np.array(values, np.int32)


TOKENS, IMAGE, MASK = f(2, 5, 16), f(1, 4, 7, 9), i([1, 1, 1, 1, 1], [1, 1, 1, 0, 0])
GRID, WIDE = (np.float32(0.02), np.uint8(120)), (np.float32(0.3), np.uint8(128))
COS, SIN = np.cos(f(16, 8)), np.sin(f(16, 8))
RNN = {"direction": "bidirectional", "hidden_size": 3}
HEADS = {"num_heads": 2}

# The operator, its opset, how many outputs to take, its inputs and its attributes.
CASES = [
    ("Conv", 11, 1, [IMAGE, f(6, 2, 2, 3), f(6)], {"group": 2, "auto_pad": "SAME_LOWER", "strides": [2, 1]}),
    (
        "ConvTranspose",
        11,
        1,
        [IMAGE, f(4, 2, 3, 3)],
        {"strides": [2, 3], "pads": [1, 0, 0, 2], "output_padding": [1, 0]},
    ),
    ("MaxPool", 12, 2, [IMAGE], {"kernel_shape": [3, 2], "strides": [2, 2], "ceil_mode": 1, "pads": [1, 0, 1, 0]}),
    ("AveragePool", 7, 1, [IMAGE], {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1], "count_include_pad": 1}),
    ("Resize", 13, 1, [f(1, 2, 300, 9), None, None, np.array([1, 2, 701, 13])], {"mode": "linear"}),
    ("Resize", 13, 1, [IMAGE, None, np.float32([1, 1, 1.7, 2.3])], {"mode": "cubic"}),
    ("Resize", 10, 1, [IMAGE, np.float32([1, 1, 0.6, 2.5])], {}),
    ("Upsample", 9, 1, [IMAGE, np.float32([1, 1, 2, 3])], {"mode": "linear"}),
    ("BatchNormalization", 9, 1, [IMAGE, f(4), f(4), f(4), f(4) ** 2], {"momentum": 0.5}),
    ("LogSoftmax", 11, 1, [IMAGE], {}),
    ("RoiAlign", 11, 1, [IMAGE, np.float32([[1, 1, 6, 5]]), np.array([0])], {"output_height": 2, "output_width": 3}),
    ("LRN", 13, 1, [IMAGE], {"size": 3, "alpha": 0.5}),
    ("LSTM", 14, 3, [f(5, 2, 4), f(2, 12, 4), f(2, 12, 3), f(2, 24), i(5, 3), f(2, 2, 3), f(2, 2, 3), f(2, 9)], RNN),
    ("GRU", 14, 2, [f(5, 2, 4), f(2, 9, 4), f(2, 9, 3), f(2, 18), i(2, 5)], RNN | {"linear_before_reset": 1}),
    ("RNN", 14, 2, [f(5, 2, 4), f(2, 3, 4), f(2, 3, 3)], RNN),
    ("DequantizeLinear", 10, 1, [u(4, 8), *GRID], {}),
    ("ConvInteger", 10, 1, [u(1, 4, 7, 9), u(6, 4, 3, 3), GRID[1], WIDE[1]], {"pads": [1, 1, 1, 1]}),
    ("QLinearConv", 10, 1, [u(1, 4, 7, 9), *GRID, u(6, 4, 3, 3), *GRID, *WIDE, i(*range(6))], {"pads": [1, 1, 1, 1]}),
    ("SimplifiedLayerNormalization", 17, 1, [TOKENS, f(16)], {"axis": -1, "epsilon": 1e-6}),
    (MS + "Attention", 17, 1, [TOKENS, f(16, 48), f(48), MASK], HEADS),
    (MS + "Attention", 17, 1, [TOKENS, f(16, 48), f(48), i(5, 2), None, f(1, 2, 5, 5)], HEADS | {"scale": 0.2}),
    (MS + "Attention", 17, 2, [TOKENS, f(16, 48), f(48), None, f(2, 2, 2, 3, 8)], HEADS | {"unidirectional": 1}),
    (MS + "MultiHeadAttention", 17, 1, [TOKENS, f(2, 5, 16), f(2, 5, 16), f(48), MASK], HEADS),
    (MS + "MultiHeadAttention", 17, 3, [TOKENS, f(2, 5, 16), f(2, 5, 16), *[None] * 3, *f(2, 2, 2, 3, 8)], HEADS),
    (
        MS + "GroupQueryAttention",
        17,
        3,
        [f(1, 4, 64), f(1, 4, 32), f(1, 4, 32), *f(2, 1, 2, 3, 16), i(6), np.int32(7), COS, SIN],
        {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "local_window_size": 3},
    ),
    (MS + "RotaryEmbedding", 17, 1, [f(2, 5, 32), np.array([3]), COS, SIN], {"interleaved": 1}),
    (MS + "SkipLayerNormalization", 17, 1, [TOKENS, f(2, 5, 16), f(16), f(16), f(16)], {"epsilon": 1e-5}),
    (MS + "SkipSimplifiedLayerNormalization", 17, 1, [TOKENS, f(2, 5, 16), f(16)], {"epsilon": 1e-5}),
    (MS + "EmbedLayerNormalization", 17, 3, [MASK * 3, MASK, f(9, 16), f(8, 16), f(2, 16), f(16), f(16), MASK], {}),
    (MS + "BiasGelu", 17, 1, [TOKENS, f(16)], {}),
    (MS + "FastGelu", 17, 1, [TOKENS, f(16)], {}),
    (MS + "QuickGelu", 17, 1, [TOKENS], {"alpha": 1.0}),
    (MS + "FusedMatMul", 17, 1, [TOKENS, f(2, 7, 16)], {"transB": 1, "alpha": 0.5}),
    (MS + "FusedGemm", 17, 1, [f(3, 16), f(7, 16), f(7)], {"transB": 1, "activation": "Relu"}),
    (MS + "FusedConv", 17, 1, [IMAGE, f(6, 4, 3, 3)], {"activation": "Clip", "activation_params": [0.0, 1.0]}),
    (MS + "DynamicQuantizeMatMul", 17, 1, [TOKENS, u(16, 8), *GRID, f(8)], {}),
    (
        MS + "QAttention",
        17,
        1,
        [u(2, 5, 16), u(16, 48), f(48), *[np.float32(0.005)] * 2, MASK, GRID[1], WIDE[1]],
        HEADS,
    ),
    (MS + "QGemm", 17, 1, [u(8, 16), *GRID, u(12, 16), *GRID, i(*range(12)), *WIDE], {"transB": 1}),
    (MS + "QLinearAdd", 17, 1, [u(8, 16), *GRID, u(16), *GRID, np.float32(0.033), WIDE[1]], {}),
    (MS + "QLinearSigmoid", 17, 1, [u(8, 16), *GRID, np.float32(1 / 256), np.uint8(0)], {}),
    (MS + "QLinearSoftmax", 17, 1, [u(8, 16), *GRID, np.float32(1 / 256), np.uint8(0)], {"opset": 13, "axis": -1}),
    (MS + "QLinearGlobalAveragePool", 17, 1, [u(1, 8, 3, 3), *GRID, *GRID], {"channels_last": 0}),
    (MS + "GatherBlockQuantized", 21, 1, [u(9, 16), MASK * 3, f(9, 2)], {"block_size": 16, "bits": 4}),
]


def one_node(op, opset, count, inputs, attributes):
    domain, _, op_type = op.rpartition(".")
    feeds = {f"in{at}": np.asarray(value) for at, value in enumerate(inputs) if value is not None}
    names = [f"in{at}" if value is not None else "" for at, value in enumerate(inputs)]
    outputs = [f"out{at}" for at in range(count)]
    graph = helper.make_graph(
        [helper.make_node(op_type, names, outputs, domain=domain, **attributes)],
        op,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ],
        [onnx.ValueInfoProto(name=name) for name in outputs],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds


@pytest.mark.parametrize("case", CASES, ids=[case[0].removeprefix(MS) for case in CASES])
def test_the_runtime_agrees_with_an_independent_reference_and_a_mirrored_result_does_not(case):
    def mirroring(model):
        function = runtime()(model)
        return lambda **feeds: [np.flip(output) for output in function(**feeds)]

    model, feeds = one_node(*case)
    sound = inspector.locate(model, feeds, on=runtime())
    assert (sound.verdict, len(sound.unchecked)) == ("healthy", 0), sound
    assert inspector.locate(model, feeds, on=mirroring).verdict == "faulty"

"""LiteRT through its converter, and both GPU backends, on Mesa's software driver."""

import subprocess
import sys

import litert_torch
import numpy as np
import pytest
import torch
from ai_edge_quantizer import quantizer, recipe
from tflite_models import Builder, on_interpreter, schema, with_scaled_weights
from torch import nn

import inspector
from inspector import InspectorError, targets

X = inspector.testing.make_tensor((1, 3, 12, 12), low=-2, high=2, seed=0)


def network():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3, groups=16), nn.Hardswish(), nn.MaxPool2d(2)
    return nn.Sequential(*layers, nn.Conv2d(16, 32, 1), nn.Tanh(), nn.Flatten(), nn.Linear(512, 64), nn.Tanh()).eval()


@pytest.fixture(scope="module")
def float_file():
    return litert_torch.convert(network(), (X,)).model_content()


def quantized(content, name, change=lambda quantizer: None):
    made = quantizer.Quantizer(bytearray(content), getattr(recipe, name)())
    change(made)
    statistics = made.calibrate({"serving_default": [{"args_0": X.numpy()}]}) if made.need_calibration else None
    return bytes(made.quantize(statistics).quantized_model)


def input_of(content):
    graph = schema.ModelT.InitFromPackedBuf(content, 0).subgraphs[0]
    tensor = graph.tensors[graph.inputs[0]]
    if tensor.type == schema.TensorType.FLOAT32:
        return X.numpy()
    levels = (X.numpy() / tensor.quantization.scale + tensor.quantization.zeroPoint).round()
    return levels.astype(np.int8 if tensor.type == schema.TensorType.INT8 else np.int16)


@pytest.mark.parametrize("target", ["cpu", "gpu32", "gpu16", "webgpu"])
def test_a_model_is_healthy_and_a_wrong_layer_is_named(on, target):
    def faulty(program):
        program.state_dict["5.weight"].data.mul_(1.02)
        return on[target](program)

    assert inspector.locate(network(), X, on=on[target]).verdict == "healthy"
    assert inspector.locate(network(), X, on=faulty).findings["module"].tolist() == ["5"]


def test_the_gpu_computes_in_the_type_that_it_states(on, float_file):
    (exact,) = on_interpreter(float_file)(X)
    errors = [np.abs(on[name](float_file)(X.numpy())[0] - exact).max() for name in ("gpu32", "gpu16")]
    assert errors[0] < 1e-5 < 1e-4 < errors[1]
    assert "allowed the rounding of float16" in repr(inspector.locate(float_file, X, on=on["gpu16"]))


@pytest.mark.parametrize("target", ["cpu", "gpu16"])
@pytest.mark.parametrize("form", ["dynamic_wi8_afp32", "dynamic_wi4_afp32", "static_wi8_ai8", "static_wi8_ai16"])
def test_the_quantizers_files_are_healthy_and_a_wrong_layer_is_named(on, float_file, form, target):
    content = quantized(float_file, form)
    diagnosis = inspector.locate(content, input_of(content), on=on[target])
    assert (diagnosis.verdict, len(diagnosis.unchecked)) == ("healthy", 0)
    if "wi8" in form:
        graph = schema.ModelT.InitFromPackedBuf(content, 0).subgraphs[0]
        names = (graph.tensors[operator.outputs[0]].name.decode() for operator in graph.operators)
        result = next(name for name in names if "Conv2d_5" in name)
        faulty = inspector.locate(
            content, input_of(content), on=lambda c: on[target](with_scaled_weights(c, result, 0.8))
        )
        assert faulty.findings["module"].tolist() == ["5"]


def test_the_advice_for_a_file_does_what_it_predicts(on, tmp_path):
    model = network()
    model[5].weight.data[:, 0] *= 30
    floats = litert_torch.convert(model, (X,)).model_content()

    def captured(content):
        return inspector.capture(content, X, tmp_path, on=on["cpu"])

    advice = captured(quantized(floats, "dynamic_wi4_afp32")).suggest_quantization(float_model=floats).iloc[0]
    better = quantized(floats, "dynamic_wi4_afp32", lambda made: exec(advice["code"], {"quantizer": made}))
    (error,) = captured(better).output_errors(float_model=floats)["rel_l2"]
    assert error == pytest.approx(advice["output_error"], rel=0.2, abs=0.005)
    assert error < advice["error_now"] / 2


def test_state_integers_keywords_and_constants_reach_the_converted_model(on):
    class Running(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(9, 8)
            self.register_buffer("total", torch.zeros(3, 8))

        def forward(self, ids, times=2, *, shift):
            self.total.add_(self.table(ids))
            return {"scaled": self.total * times + shift, "peak": self.total.argmax(-1), "count": 3}

    runs = [((torch.tensor(ids), 2), {"shift": torch.randn(8)}) for ids in ([1, 2, 3], [4, 4, 0])]
    assert inspector.locate(Running().eval(), runs, on=on["cpu"]).verdict == "healthy"


def test_runs_of_several_sizes(on):
    runs = [torch.randn(rows, 8) for rows in (3, 5)]
    assert inspector.locate(nn.Sequential(nn.Linear(8, 8), nn.Tanh()).eval(), runs, on=on["cpu"]).verdict == "healthy"


class TestWhatTheGpuDoesNotTake:
    X = np.ones((2, 2, 2, 2, 2, 2), np.float32)

    def test_a_model_of_which_it_takes_nothing_is_refused(self, on):
        b = Builder()
        content = b.returns(b.op("TANH", [b.input("x", self.X.shape)], "y", self.X.shape))
        with pytest.raises(InspectorError, match=r"the GPU took none of the model's operators.*TANH"):
            inspector.locate(content, self.X, on=on["gpu16"])

    def test_what_stayed_on_the_cpu_is_listed(self, on):
        b = Builder()
        rows = b.op("RESHAPE", [b.input("x", self.X.shape), b.constant([8, 8])], "rows", [8, 8])
        diagnosis = inspector.locate(b.returns(b.op("TANH", [rows], "y", [8, 8])), self.X, on=on["gpu16"])
        assert diagnosis.verdict == "healthy"
        assert diagnosis.notes[0].startswith("1 operator of 2 stayed on the CPU, as the GPU refuses RESHAPE")

    def test_webgpu_lists_its_nodes_too(self, on):
        class Counting(nn.Module):
            def forward(self, x):
                return x.tanh().isnan()

        assert "stayed on CPUExecutionProvider: 1 IsNaN" in inspector.locate(Counting(), X, on=on["webgpu"]).notes[0]

    def test_without_a_driver_litert_refuses(self, monkeypatch, float_file):
        monkeypatch.setenv("VK_DRIVER_FILES", "none.json")
        with pytest.raises(InspectorError, match="LiteRT finds no GPU"):
            inspector.locate(float_file, X, on=targets.litert(accelerator="gpu"))

    def test_without_a_device_webgpu_refuses(self, monkeypatch):
        monkeypatch.delenv("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER")
        code = "import inspector; inspector.targets.onnxruntime(providers=['WebGpuExecutionProvider'])"
        done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
        if done.returncode == 0:
            pytest.skip("this machine has a real GPU")
        assert "WebGpuExecutionProvider finds no GPU" in done.stderr


def test_webgpus_erf_in_float16_is_accurate_only_beside_one(on):
    class Erf(nn.Module):
        def forward(self, x):
            return x.erf()

    assert inspector.locate(Erf(), X.half() / 3, on=on["webgpu"]).verdict == "healthy"


def test_an_input_that_is_also_returned(on):
    b = Builder()
    x = b.input("x", [4, 16])
    content = b.returns(b.op("TANH", [x], "y", [4, 16]), x, signature="serving_default")
    assert inspector.locate(content, b.weights(4, 16), on=on["gpu32"]).verdict == "healthy"


def test_near_ties_of_an_argmax_after_an_int8_resize(on):
    b, grid = Builder(), ("int8", (0.1, 3))
    resize = schema.ResizeBilinearOptionsT(halfPixelCenters=True)
    x = b.input("x", [1, 8, 8, 8], *grid)
    y = b.op("RESIZE_BILINEAR", [x, b.constant([20, 20])], "large", [1, 20, 20, 8], *grid, resize, version=3)
    y = b.op("ARG_MAX", [y, b.constant(3)], "best", [1, 20, 20], "int32", options=schema.ArgMaxOptionsT(2), version=2)
    levels = b.random.integers(-128, 127, (1, 8, 8, 8), np.int8)
    assert inspector.locate(b.returns(y), levels, on=on["gpu32"]).verdict == "healthy"


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_a_model_that_pt2e_quantized_is_healthy(is_dynamic):
    from litert_torch.quantize import pt2e_quantizer, quant_config
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(800, 10)).eval()
    config = pt2e_quantizer.get_symmetric_quantization_config(is_per_channel=True, is_dynamic=is_dynamic)
    made = pt2e_quantizer.PT2EQuantizer().set_global(config)
    observed = prepare_pt2e(torch.export.export(model, (X,)).module(), made)
    observed(X)
    target = targets.litert(quant_config=quant_config.QuantConfig(pt2e_quantizer=made))
    assert inspector.locate(convert_pt2e(observed, fold_quantize=False), X, on=target).verdict == "healthy"

"""targets.onnxruntime(), called directly, with the eager model as witness."""

import threading
import time

import onnxruntime
import pytest
import torch
from onnxruntime.capi.onnxruntime_pybind11_state import EPFail
from target_cases import LAYOUTS, Cache, Tangle, assert_behaves_like, cache_calls, interrupted_after, tangled_calls
from torch import nn

from inspector import InspectorError, targets

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
X = torch.linspace(-1, 1, 8).reshape(2, 4)


class Formula(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.formula = formula

    def forward(self, x, y):
        return self.formula(x, y)


@pytest.fixture(scope="module")
def target():
    return targets.onnxruntime()


@pytest.fixture
def linear():
    return torch.export.export(nn.Linear(4, 4).eval(), (X,))


class TestCalls:
    @pytest.mark.parametrize("functional", [False, True])
    def test_keywords_constants_writes_and_state(self, target, functional):
        calls = tangled_calls()
        program = torch.export.export(Tangle(5.0), *calls[0])
        program = program.run_decompositions({}) if functional else program
        assert_behaves_like(Tangle(5.0), target, calls, program)
        assert program.state_dict["total"].tolist() == [5, 5, 5]

    def test_a_cache_survives_a_failed_run(self, target):
        model, calls = Cache(), cache_calls()
        function = assert_behaves_like(model, target, calls)
        x, position = calls[0][0]
        before = function(x, position)
        with pytest.raises(RuntimeError, match="ONNXRuntimeError"):
            function(x, torch.tensor([9]))
        torch.testing.assert_close(function(x, position), before)

    def test_inputs_of_any_layout(self, target):
        assert_behaves_like(nn.Conv2d(3, 2, 3), target, [((make(),), {}) for make in reversed(LAYOUTS.values())])

    def test_dynamic_shapes_and_integers_with_a_written_input(self, target):
        model = Formula(lambda x, count: (x.add_(count) * 2, x.shape[0] + count))
        sizes = {0: torch.export.Dim.DYNAMIC}, torch.export.Dim.DYNAMIC
        program = torch.export.export(model, (torch.randn(3), 4), dynamic_shapes=sizes)
        assert_behaves_like(model, target, [((torch.randn(size), 10 - size), {}) for size in (3, 6)], program)

    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
    def test_types_that_numpy_lacks(self, target, dtype):
        model = Formula(lambda x, y: ((x.float() * 2).to(dtype), (y.float() * 2).to(dtype)))
        assert_behaves_like(model, target, [((X.to(dtype).t(), torch.tensor(1.5).to(dtype)), {})])

    def test_complex_numbers(self, target):
        x = torch.randn(3, dtype=torch.complex64)
        assert_behaves_like(Formula(lambda x, y: x * y), target, [((x, x + 1), {})])

    def test_an_unused_input_that_the_exporter_drops(self, target, monkeypatch):
        export = torch.onnx.export

        def dropping(*arguments, **options):
            converted = export(*arguments, **options)
            converted.model.graph.inputs.pop(0)
            return converted

        monkeypatch.setattr(torch.onnx, "export", dropping)
        assert_behaves_like(Formula(lambda x, y: (y + 1, y)), target, [((X, -X), {})])

    def test_weights_in_a_second_file(self, target, monkeypatch):
        monkeypatch.setattr("torch.onnx._internal.exporter._onnx_program._LARGE_MODEL_THRESHOLD", 0)
        function = assert_behaves_like(nn.Linear(4, 256), target, [((X,), {})])
        assert (function._folder.path / "model.onnx.data").stat().st_size >= 4096

    def test_a_call_that_the_export_does_not_cover(self, target):
        function = target(torch.export.export(Formula(lambda x, y: x * y), (X, 2)))
        with pytest.raises(InspectorError, match="exported with y=2, and cannot take 3"):
            function(X, 3)
        with pytest.raises(InspectorError, match="not arranged as the program's were"):
            function(X)


def test_a_long_run_is_interrupted_and_terminated(target):
    def powers(x, y):
        for _ in range(150):
            x = x @ y
        return x

    square = dict.fromkeys((0, 1), torch.export.Dim("side"))
    program = torch.export.export(Formula(powers), (torch.eye(3), torch.eye(3)), dynamic_shapes=(square, square))
    function, large = target(program), torch.eye(2048)
    start = time.monotonic()
    with interrupted_after(0.3):
        function(large, large)
    for thread in threading.enumerate():
        if thread.name == "onnxruntime":
            thread.join()
    assert time.monotonic() - start < 5
    torch.testing.assert_close(function(torch.eye(3), torch.eye(3)), [torch.eye(3)])


class TestProviders:
    @pytest.fixture
    def listed_cuda(self, monkeypatch):
        """As in a build for GPUs on a machine that lacks their libraries."""
        if CUDA in onnxruntime.get_available_providers():
            pytest.skip("needs a build without CUDA")
        monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA, CPU])

    @pytest.mark.parametrize("providers", [["NoSuchProvider"], [("NoSuchProvider", {"device_id": 0}), CPU]])
    def test_one_that_is_not_installed(self, providers):
        with pytest.raises(InspectorError, match=r"has no NoSuchProvider, only .*CPUExecutionProvider"):
            targets.onnxruntime(providers=providers)

    @pytest.mark.parametrize("providers", [CPU, [[CPU, {}]]])
    def test_a_malformed_list(self, providers):
        with pytest.raises(InspectorError, match="; give "):
            targets.onnxruntime(providers=providers)

    @pytest.mark.filterwarnings("ignore:Specified provider")
    def test_one_that_does_not_start(self, listed_cuda, linear):
        with pytest.raises(InspectorError, match="CUDAExecutionProvider did not start"):
            targets.onnxruntime(providers=[CUDA, CPU])(linear)

    def test_one_in_the_session_options_that_does_not_start(self, linear):
        class Options(onnxruntime.SessionOptions):
            def has_providers(self):
                return True

        with pytest.raises(InspectorError, match="the provider in sess_options did not start"):
            targets.onnxruntime(sess_options=Options())(linear)

    def test_one_that_takes_no_operator(self, listed_cuda, linear, monkeypatch):
        class Session(onnxruntime.InferenceSession):
            def __init__(self, path, providers, **options):
                super().__init__(path, providers=[CPU], **options)

            def get_providers(self):
                return [CUDA, CPU]

        monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
        with pytest.raises(InspectorError, match="CUDAExecutionProvider took none of the model's operators"):
            targets.onnxruntime(providers=[CUDA])(linear)

    def test_one_that_fails_in_a_run(self, linear, monkeypatch):
        def failing(*_):
            raise EPFail("the device was lost")

        function = targets.onnxruntime(providers=[(CPU, {})], sess_options=onnxruntime.SessionOptions())(linear)
        function(X)
        assert function.nanoseconds > 0
        monkeypatch.setattr(type(function._run.session._session._sess), "run_with_ort_values", failing)
        with pytest.raises(InspectorError, match=r"stopped working.*the device was lost"):
            function(X)

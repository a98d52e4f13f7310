"""A PyTorch model on a target of the user's own, which runs ONNX Runtime's quantizer."""

import onnxruntime
import pytest
import torch
from onnxruntime import quantization as tools
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from torch import nn

import inspector

X = torch.randn(2, 8, 64, generator=torch.Generator().manual_seed(0))
UNSIGNED = tools.QuantType.QUInt8  # with signed weights, some CPUs saturate


class Calibration(tools.CalibrationDataReader):
    def __init__(self, name):
        self.runs = iter([{name: X.numpy()}])

    def get_next(self):
        return next(self.runs, None)


def quantizing(kind, path, factor):
    def target(program):
        if "1.0.weight" in program.state_dict:
            program.state_dict["1.0.weight"].data.mul_(factor)
        model = torch.onnx.export(program, dynamo=True, verbose=False).model_proto
        del model.graph.value_info[:]
        name = model.graph.input[0].name
        if kind == "dynamic":
            tools.quantize_dynamic(model, path, weight_type=UNSIGNED)
        elif kind == "4 bits":
            quantizer = MatMulNBitsQuantizer(model, block_size=16)  # blocks of 32 spoil the output by over 10%
            quantizer.process()
            quantizer.model.save_model_to_file(str(path))
        else:
            tools.quantize_static(model, path, Calibration(name), activation_type=UNSIGNED, weight_type=UNSIGNED)
        session = onnxruntime.InferenceSession(path)
        return lambda x: session.run(None, {name: x.numpy()})

    return target


@pytest.mark.parametrize("kind", ["dynamic", "static", "4 bits"])
def test_it_is_known_to_quantize_and_a_fault_is_still_named_alone(kind, tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(3))).eval()
    sound = inspector.locate(model, X, on=quantizing(kind, tmp_path / "model.onnx", 1))
    assert (sound.verdict, f"quantizes the model to {4 if kind == '4 bits' else 8} bits" in sound.notes[0]) == (
        "healthy",
        True,
    )
    faulty = inspector.locate(model, X, on=quantizing(kind, tmp_path / "model.onnx", 0.5))
    assert faulty.findings["module"].tolist() == ["1.0"]

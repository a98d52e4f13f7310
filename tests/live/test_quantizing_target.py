"""targets.executorch(quantizer=, calibration=): the whole way from the float model."""

import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import XNNPACKQuantizer, get_symmetric_quantization_config
from torch import nn

import inspector
from inspector import targets

IMAGES = [inspector.testing.make_tensor((size, 3, 8, 8), low=-2, high=2, seed=size) for size in (4, 2)]


class Block(nn.Module):
    def __init__(self, skips):
        super().__init__()
        self.skips, self.conv, self.norm = skips, nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8)
        self.norm.running_var.fill_(0.2)

    def forward(self, x):
        raw = self.conv(x)
        return self.norm(raw) + raw if self.skips else self.norm(raw)


class Outlier(nn.Module):
    def forward(self, x):
        return (x + 3000 * torch.eye(8)).clamp(max=1)


def model_with(middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), Block(skips=False), middle(), nn.Conv2d(8, 4, 1)).eval()


def int8():
    quantizer = XNNPACKQuantizer().set_global(get_symmetric_quantization_config(is_per_channel=True))
    return targets.executorch(partitioner=[XnnpackPartitioner()], quantizer=quantizer, calibration=IMAGES)


def places(diagnosis):
    return diagnosis.findings[["stage", "module", "cause"]].values.tolist()


def test_a_sound_model_of_two_sizes_is_quantized_and_healthy():
    model = model_with(nn.ReLU)
    diagnosis = inspector.locate(model, IMAGES, on=int8())
    assert diagnosis.verdict == "healthy"
    error = (diagnosis.dump.outputs()[0] - model(IMAGES[0])).norm() / model(IMAGES[0]).norm()
    assert 1e-3 < error < 0.05
    assert diagnosis.dump.output_errors()["rel_l2"].item() == pytest.approx(error.item(), rel=1e-3)
    assert len(diagnosis.dump.quantization(float_model=model))


def test_a_norm_that_prepare_folds_into_a_convolution_with_another_reader():
    diagnosis = inspector.locate(model_with(lambda: Block(skips=True)), IMAGES[0], on=int8())
    assert places(diagnosis) == [["export", "2.conv", "quantizer pass"]]


def test_a_recipe_that_spoils_the_output():
    assert places(inspector.locate(model_with(Outlier), IMAGES[0], on=int8())) == [["precision", "2", "quantization"]]


def test_dynamic_quantization_is_held_to_what_the_backend_loses():
    class Rows(nn.Module):
        def forward(self, x):
            return x / x.norm(dim=-1, keepdim=True)

    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(32, 32, bias=False), Rows()).eval(), torch.randn(1, 8, 32)
    x[0, 0] *= 100  # one scale for the tensor would wipe out the other rows, and XNNPACK takes one for each
    quantizer = XNNPACKQuantizer().set_global(get_symmetric_quantization_config(is_per_channel=True, is_dynamic=True))
    target = targets.executorch(partitioner=[XnnpackPartitioner()], quantizer=quantizer, calibration=[x])
    assert inspector.locate(model, x, on=target).verdict == "healthy"


@pytest.mark.slow
def test_a_fault_in_a_tapped_integer_layer_has_its_impact():
    model = model_with(nn.ReLU)
    quantized = int8()(torch.export.export(model, (IMAGES[0],))).quantization.program

    def zeroing(program):
        next(weight for weight in program.state_dict.values() if weight.dtype == torch.int8).data[:4].zero_()
        return targets.executorch(partitioner=[XnnpackPartitioner()])(program)

    culprits = inspector.locate(quantized, IMAGES[0], on=zeroing).culprits
    assert culprits["impact"].tolist() == pytest.approx([1], abs=0.05)


def test_one_without_the_other():
    with pytest.raises(inspector.InspectorError, match="go together"):
        targets.executorch(quantizer=XNNPACKQuantizer())

"""Repairs on the real runtimes, each held against a plain run of the model."""

import copy
from collections import OrderedDict
from dataclasses import replace

import pytest
import torch
from executorch.backends.arm.ethosu import EthosUCompileSpec
from executorch.backends.arm.quantizer import EthosUQuantizer
from executorch.backends.arm.quantizer import get_symmetric_quantization_config as arm_config
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import XNNPACKQuantizer
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import get_symmetric_quantization_config as xnnpack_config
from executorch.exir.backend.partitioner import Partitioner
from real_bugs import CASES
from torch import nn
from torchao.quantization import Int8DynamicActivationIntxWeightConfig, quantize_
from torchao.quantization.granularity import PerAxis
from torchao.quantization.pt2e import MinMaxObserver
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer.composable_quantizer import ComposableQuantizer

import inspector

CHANGES = {
    "compile_softmax_axis": "pattern_matcher off",
    "compile_reversed_snapshot": "off the compiler",
    "onnx_dropped_epsilon": "exporter's optimizer off",
    "onnx_masked_row": "decomposed",
    "xnnpack_softmax_after_conv": "off the delegate",
}


def error(function, model, inputs):
    with torch.no_grad():
        actual, expected = function(*inputs), model(*inputs)
    return float((actual - expected).norm() / expected.norm())


def chosen(repaired):
    return repaired.trials.set_index("chosen").loc[True]


@pytest.mark.parametrize("name", [pytest.param(one, marks=[pytest.mark.slow] * ("xnnpack" in one)) for one in CHANGES])
def test_a_real_bug_is_repaired(name):
    case = CASES[name]()
    repaired = inspector.repair(case["model"], case["inputs"], on=case["target"], goal=1e-4)
    assert repaired.verdict == "repaired"
    assert repaired.trials.query("result == 'meets the goal'")["change"].str.contains(CHANGES[name]).any()
    assert error(repaired.build(), case["model"], case["inputs"]) < 1e-4


class OtherPartitioner(Partitioner):
    """It has no configs, as those of most backends have none."""

    def partition(self, program):
        return XnnpackPartitioner().partition(program)


@pytest.mark.slow
def test_a_layer_is_kept_off_any_partitioner_and_the_users_own_is_left_as_it_is():
    case = CASES["xnnpack_softmax_after_conv"]()
    target = inspector.targets.executorch(partitioner=[partitioner := OtherPartitioner()])
    repaired = inspector.repair(case["model"], case["inputs"], on=target)
    assert (repaired.verdict, chosen(repaired)["layers"]) == ("repaired", ["rows"])
    assert error(repaired.build(), case["model"], case["inputs"]) < 1e-4
    assert "partition" not in vars(partitioner)


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.scores = nn.Linear(16, 16)
        self.register_buffer("mask", torch.full((16, 16), -1e4).triu(1))

    def forward(self, x):
        return (self.scores(x) + self.mask).softmax(-1)


class Indexed(nn.Linear):
    def forward(self, x):
        return super().forward(x[torch.arange(4) + 1])


def made(build, spread=1):
    torch.manual_seed(0)
    return build().eval(), [(torch.randn(16, 16) * spread,) for _ in range(7)]


def layers():
    return nn.Sequential(OrderedDict(a=nn.Linear(16, 16), act=nn.Tanh(), b=nn.Linear(16, 16), c=nn.Linear(16, 16)))


def int8(calibration, quantizer=None):
    quantizer = quantizer or XNNPACKQuantizer().set_global(xnnpack_config(is_per_channel=True))
    return inspector.targets.executorch(
        partitioner=[XnnpackPartitioner()], quantizer=quantizer, calibration=calibration
    )


def repaired_on(target, model, runs, goal):
    repaired = inspector.repair(model, runs[3:], on=target, goal=goal)
    assert repaired.verdict == "repaired"
    assert error(repaired.build(), model, runs[-1]) <= chosen(repaired)["error"] * 1.001 <= goal
    assert chosen(repaired)["predicted"] == pytest.approx(chosen(repaired)["search_error"], rel=0.2, abs=1e-5)
    return repaired


@pytest.mark.slow
def test_a_mask_that_sets_the_scale_is_dealt_with():
    model, runs = made(Masked)
    repaired = repaired_on(int8(runs[:3]), model, runs, 0.1)
    assert repaired.trials["error"][0] > 0.3
    assert "smaller mask (-20)" in set(repaired.trials.query("result == 'meets the goal'")["change"])


@pytest.mark.slow
def test_a_channel_of_outliers_is_smoothed():
    spread = torch.ones(16).index_fill(0, torch.tensor(3), 200)
    model, runs = made(layers, spread)
    model.a.weight.data /= spread
    repaired = repaired_on(int8(runs[:3]), model, runs, 0.1)
    assert "smoothed outliers" in set(repaired.trials.query("result == 'meets the goal'")["change"])


@pytest.mark.slow
def test_a_quantizer_that_we_do_not_know_keeps_layers_in_float():
    model, runs = made(layers)
    model.b.weight.data[0, 0], model.c.weight.data[:, 0] = 50, 0
    quantizer = ComposableQuantizer([XNNPACKQuantizer().set_global(xnnpack_config())])
    prepare_pt2e(torch.export.export(model, runs[0]).module(), quantizer)  # after which it holds that model's nodes
    repaired = repaired_on(int8(runs[:3], quantizer), model, runs, 0.03)
    assert "b" in chosen(repaired)["layers"]
    assert "annotate" not in vars(quantizer)


def test_a_quantizer_that_breaks_the_model_is_blamed_and_worked_round():
    model, runs = made(lambda: Indexed(16, 16))
    repaired = repaired_on(int8(runs[:3]), model, runs, 0.1)
    assert "the quantizer has broken the model" in repaired.trials["result"][0]
    assert chosen(repaired)["change"] == "plain scalars"


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(32, 32) for _ in range(3))
        for layer in self.children():
            layer.weight.data[0] *= 5

    def forward(self, x):
        return self.c(self.a(x) * self.b(x))


def sixteen_bits():
    config = xnnpack_config()
    spec = replace(config.input_activation, observer_or_fake_quant_ctr=MinMaxObserver.with_args(eps=2**-20))
    spec = replace(spec, dtype=torch.int16, quant_min=-32768, quant_max=32767)
    return XNNPACKQuantizer().set_global(replace(config, input_activation=spec, output_activation=spec))


def for_arm():
    quantizer = EthosUQuantizer(EthosUCompileSpec("ethos-u85-128")).set_global(arm_config(is_per_channel=False))
    return quantizer.set_module_name("c", arm_config(is_per_channel=False))


def by_pt2e(make_quantizer, calibration_scale=1):
    def quantized(model, x, advice=""):
        exec(advice, {"quantizer": (quantizer := make_quantizer())})
        prepared = prepare_pt2e(torch.export.export(model, (x,)).module(), quantizer)
        prepared(x * (1 if "Then calibrate" in advice else calibration_scale))
        return convert_pt2e(prepared)

    return quantized


def by_torchao(model, x, advice="quantize_(model, config)"):
    config = Int8DynamicActivationIntxWeightConfig(weight_dtype=torch.int4, weight_granularity=PerAxis(0))
    model = copy.deepcopy(model)
    exec(advice, {"model": model, "config": config} | ({} if "import" in advice else {"quantize_": quantize_}))
    return model


@pytest.mark.parametrize(
    ("quantized", "backend", "changes"),
    [
        (by_pt2e(sixteen_bits), "cpu", {"per-channel weights", "keep float"}),
        (by_pt2e(for_arm), "EthosUBackend", {"per-channel weights", "16-bit activations", "keep float"}),
        (by_pt2e(for_arm, 0.3), "EthosUBackend", {"recalibrate"}),
        (by_torchao, "cpu", {"keep float"}),
    ],
    ids=["16 bits", "arm", "arm, badly calibrated", "torchao"],
)
def test_advice_keeps_the_recipe_and_gives_what_it_predicts(quantized, backend, changes, tmp_path):
    def target(program):
        module = program.module()
        module.backend = backend
        return module

    torch.manual_seed(0)
    model, x = Gated().eval().requires_grad_(False), torch.randn(64, 32)
    dump = inspector.capture(torch.export.export(quantized(model, x), (x,)), x, tmp_path, on=target)
    table = dump.suggest_quantization(float_model=model)
    assert changes <= set(table["change"])
    for row in table[table["change"].isin(changes)].itertuples():
        assert error(quantized(model, x, row.code), model, (x,)) == pytest.approx(row.output_error, rel=0.3, abs=1e-4)

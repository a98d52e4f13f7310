"""Quantized models in the forms that users make them: `python quantized.py FOLDER CASE...`.

Each capture also keeps the float model's outputs, as float_outputs.pt.
"""

import copy
import sys
from collections.abc import Collection
from pathlib import Path

import executorch.kernels.quantized  # noqa: F401  (registers the out variants)
import torch
from capture import shorten_source_paths
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xq
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from executorch.runtime import Runtime
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e


class LayerQuantizer(xq.XNNPACKQuantizer):
    """The stock quantizer's first step turns scalars into tensors, which breaks transformers' graphs."""

    def transform_for_annotation(self, model):
        return model


def quantize(model, calibration, *, dynamic, per_channel=True, keep_float: Collection[str] = (), advice="", **weights):
    """`advice` is code from suggest_quantization(), which is run where a user would paste it."""

    def is_wanted(node):
        paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
        return not any(path in keep_float for path in paths)

    config = xq.get_symmetric_quantization_config(is_per_channel=per_channel, is_dynamic=dynamic, **weights)
    quantizer = LayerQuantizer().set_global(config).set_filter_function(is_wanted)
    exec(advice, {"quantizer": quantizer})
    observed = prepare_pt2e(torch.export.export(model, calibration[0]).module(), quantizer)
    for inputs in calibration:
        observed(*inputs)
    return convert_pt2e(observed)


@torch.no_grad()
def run(model, quantized, runs, folder: Path, *, xnnpack=True, float_graph=False, buffer_bytes=1 << 20) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    program = to_edge_transform_and_lower(
        torch.export.export(quantized, runs[0]),
        partitioner=[XnnpackPartitioner()] if xnnpack else [],
        compile_config=EdgeCompileConfig(_check_ir_validity=False),
        generate_etrecord=True,
    ).to_executorch()
    record = program.get_etrecord()
    if float_graph:
        record.add_extra_export_modules({"float": torch.export.export(model, runs[0])})
    record.save(folder / "model.etrecord")
    shorten_source_paths(folder / "model.etrecord")
    loaded = Runtime.get().load_program(program.buffer, enable_etdump=True, debug_buffer_size=buffer_bytes)
    method = loaded.load_method("forward")
    for inputs in runs:
        method.execute(inputs)
    loaded.write_etdump_result_to_file(str(folder / "model.etdp"), str(folder / "debug.bin"))
    (folder / "debug.bin").write_bytes((folder / "debug.bin").read_bytes().rstrip(b"\0") + bytes(4096))
    torch.save(runs, folder / "inputs.pt")
    torch.save([model(*inputs) for inputs in runs], folder / "float_outputs.pt")


class Troubled(nn.Module):
    """`wide` has one output channel far larger than the rest, and `spiky` makes a few very large activations."""

    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8)
        self.wide, self.spiky = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 1)
        self.head = nn.Linear(8, 8)
        with torch.no_grad():
            self.norm.running_var.uniform_(0.2, 2)
            self.norm.running_mean.normal_(0, 0.3)
            self.wide.weight[0] *= 60
            self.spiky.weight[:, 0] /= 60

    def forward(self, x):
        hidden = self.wide(self.norm(self.stem(x)).relu())
        return self.head(self.spiky(hidden).relu().permute(0, 2, 3, 1))


def troubled(folder: Path, keep_float: Collection[str] = (), advice="", calibration_scale=1.0, **options) -> None:
    torch.manual_seed(0)
    model, runs = Troubled().eval(), [(torch.randn(1, 3, 8, 8),) for _ in range(2)]
    calibration = [(x * calibration_scale,) for (x,) in runs]
    converted = quantize(model, calibration, dynamic=False, per_channel=False, keep_float=keep_float, advice=advice)
    run(model, converted, runs, folder, **options)


def perceptron():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 32), nn.GELU(), nn.Linear(32, 8)).eval(), [(torch.randn(4, 64),)]


def int4_by_channel(folder: Path) -> None:
    model, runs = perceptron()
    run(model, quantize(model, runs, dynamic=True, weight_qmin=-8, weight_qmax=7), runs, folder)


def int4_by_group(folder: Path, **options) -> None:
    from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup, quantize_

    model, runs = perceptron()
    quantize_(quantized := copy.deepcopy(model), Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(32)))
    run(model, quantized, runs, folder, **options)


class SharedConvolution(nn.Module):
    """prepare_pt2e folds the norm into the convolution, although the sum reads that too."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.norm, self.head = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Conv2d(8, 4, 1)
        self.norm.running_var.fill_(0.1)

    def forward(self, x):
        raw = self.conv(x)
        return self.head(self.norm(raw) + raw)


def wrong_fold(folder: Path) -> None:
    model, runs = SharedConvolution().eval(), [(torch.randn(1, 3, 6, 6),) for _ in range(2)]
    converted = quantize(copy.deepcopy(model), runs, dynamic=False)
    run(model, converted, runs, folder, xnnpack=False, float_graph=True)


CASES = {
    "wrong_fold": wrong_fold,
    "troubled": lambda folder: troubled(folder, xnnpack=False, float_graph=True),
    "troubled_xnnpack": troubled,
    "troubled_kept": lambda folder: troubled(folder, keep_float=["wide", "spiky"]),
    "badly_calibrated": lambda folder: troubled(folder, calibration_scale=0.2),
    "int4_by_channel": int4_by_channel,
    "int4_by_group": lambda folder: int4_by_group(folder, float_graph=True),
}

if __name__ == "__main__":
    for case in sys.argv[2:]:
        CASES[case](Path(sys.argv[1]) / case)

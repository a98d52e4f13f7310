"""Captures on emulated Arm64 CPUs, by runner/capture.cpp: `python arm64.py FOLDER [CASE...]`.

Needs Debian's g++-aarch64-linux-gnu and qemu-user, and ExecuTorch's aarch64 wheel: `make build/arm64/unpacked`.
"""

import argparse
import copy
import json
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import executorch.kernels.quantized  # noqa: F401  (registers the out variants)
import make_corpus
import torch
from capture import shorten_source_paths, trim_zeros
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xq
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from torch import nn
from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup, quantize_
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

ROOT = Path(__file__).resolve().parents[3]
EXECUTORCH = ROOT / "build" / "arm64" / "executorch"
FAULT_FACTOR = 1.05


@dataclass(frozen=True)
class Case:
    """The record describes the sound model. If there is a `culprit`, the device runs a twin with its weight scaled."""

    about: str
    make: Callable[[], tuple[nn.Module, torch.Tensor]]
    precision: str = "float32"  # or float16, static int8, dynamic int8, int4
    xnnpack: bool = True
    cpu: str = "cortex-a76"
    culprit: str | None = None


class Cnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3, padding=1)
        self.depthwise, self.pointwise = nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.Conv2d(8, 16, 1)
        self.head = nn.Linear(16 * 4 * 4, 10)

    def forward(self, x):
        x = nn.functional.max_pool2d(self.stem(x).relu(), 2)
        return self.head(self.pointwise(self.depthwise(x).relu()).flatten(1))


def cnn():
    return Cnn(), torch.randn(1, 3, 8, 8)


def transformer():
    return make_corpus.Block(16), torch.randn(1, 8, 16)


def linears():
    return nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 16)), torch.randn(4, 64)


def with_fault(case: Case, culprit: str) -> Case:
    return replace(
        case, about=f"{case.about}; the weight of {culprit} is {FAULT_FACTOR} times too large", culprit=culprit
    )


CASES = {
    "cnn_float32": Case("A CNN in float32 on XNNPACK", cnn),
    "cnn_float16": Case("A CNN in float16 on XNNPACK", cnn, "float16"),
    "cnn_int8": Case("A CNN in static int8 on XNNPACK", cnn, "static int8"),
    "cnn_int8_a53": Case(
        "The int8 CNN on a CPU without dot-product instructions", cnn, "static int8", cpu="cortex-a53"
    ),
    "cnn_cpu_kernels": Case("A CNN in float32 on CPU kernels", cnn, xnnpack=False),
    "transformer_float32": Case("A transformer block in float32 on XNNPACK", transformer),
    "transformer_float16": Case("A transformer block in float16 on XNNPACK", transformer, "float16"),
    "linears_dynamic_int8": Case("Linears in dynamic int8 on XNNPACK", linears, "dynamic int8"),
    "linears_int4": Case("Linears with 4-bit weights in groups of 32 on XNNPACK", linears, "int4"),
}
CULPRITS = {"cnn_float32": "pointwise", "cnn_float16": "pointwise", "cnn_int8": "pointwise", "linears_int4": "0"}
CASES |= {f"{name}_fault": with_fault(CASES[name], culprit) for name, culprit in CULPRITS.items()}


def build(folder: Path) -> Path:
    """Compiles the runner with the command of docs/capturing.md."""
    page = (ROOT / "docs" / "capturing.md").read_text()
    command = re.search(r"^```sh\n(.*?)^```", page, re.MULTILINE | re.DOTALL)[1]
    shutil.copy(ROOT / "runner" / "capture.cpp", folder)
    subprocess.run(["sh", "-c", command], cwd=folder, env=os.environ | {"ET": str(EXECUTORCH)}, check=True)
    return folder / "capture"


def convert(model: nn.Module, x: torch.Tensor, precision: str, culprit: str | None = None) -> nn.Module:
    """A copy of the model in `precision`, with the culprit's weight scaled."""
    model = copy.deepcopy(model)
    if precision.endswith("int8"):
        # Calibration comes before the fault, so that a twin has the sound model's quantization parameters.
        config = xq.get_symmetric_quantization_config(is_per_channel=True, is_dynamic=precision == "dynamic int8")
        model = prepare_pt2e(torch.export.export(model, (x,)).module(), xq.XNNPACKQuantizer().set_global(config))
        model(x)
    if culprit:
        model.get_parameter(f"{culprit}.weight").mul_(FAULT_FACTOR)
    if precision.endswith("int8"):
        return convert_pt2e(model)
    if precision == "int4":
        quantize_(model, Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(32)))
    return model.to(x.dtype)


def lower(model: nn.Module, x: torch.Tensor, xnnpack: bool):
    return to_edge_transform_and_lower(
        torch.export.export(model, (x,)),
        partitioner=[XnnpackPartitioner()] if xnnpack else [],
        compile_config=EdgeCompileConfig(_check_ir_validity=False),
        generate_etrecord=True,
    ).to_executorch()


def qemu(cpu: str) -> list[str]:
    return ["qemu-aarch64", "-cpu", cpu, "-L", "/usr/aarch64-linux-gnu", "-E", f"LD_LIBRARY_PATH={EXECUTORCH / 'lib'}"]


def emulate(runner: Path, cpu: str, x: torch.Tensor, folder: Path) -> torch.Tensor:
    """Runs the folder's program, leaves its dump and buffer there, and returns its output, flat."""
    with tempfile.TemporaryDirectory() as name:
        device = Path(name)
        x.numpy().tofile(device / "input0.bin")
        subprocess.run([*qemu(cpu), runner, folder.resolve() / "model.pte", "input0.bin"], cwd=device, check=True)
        trim_zeros(device / "debug.bin")
        for file in ("model.etdp", "debug.bin"):
            shutil.copy(device / file, folder)
        return torch.frombuffer(bytearray((device / "output0.bin").read_bytes()), dtype=x.dtype)


@torch.no_grad()
def capture(case: Case, runner: Path, folder: Path) -> dict:
    """Fills the folder, and returns its truth."""
    torch.manual_seed(0)
    model, x = case.make()
    x = x.half() if case.precision == "float16" else x
    sound = convert(model.eval(), x, case.precision)
    recorded = on_device = lower(sound, x, case.xnnpack)
    if case.culprit:
        on_device = lower(convert(model, x, case.precision, case.culprit), x, case.xnnpack)
        assert on_device.debug_handle_map == recorded.debug_handle_map, "the fault changed the graph"

    folder.mkdir(parents=True, exist_ok=True)
    recorded.get_etrecord().save(folder / "model.etrecord")
    shorten_source_paths(folder / "model.etrecord")
    (folder / "model.pte").write_bytes(on_device.buffer)
    torch.save([(x,)], folder / "inputs.pt")

    actual, expected = emulate(runner, case.cpu, x, folder).double(), sound(x).flatten().double()
    rel_l2 = float((actual - expected).norm() / expected.norm())
    truth = {
        "about": case.about,
        "cpu": case.cpu,
        "verdict": "faulty" if case.culprit else "healthy",
        "culprits": [case.culprit] if case.culprit else [],
        "off_from_eager": float(f"{rel_l2:.2g}"),  # against the sound model, in the case's precision
    }
    (folder / "truth.json").write_text(json.dumps(truth, indent=1) + "\n")
    return truth


def main() -> None:
    parser = argparse.ArgumentParser(description="Capture the named cases, or all, into FOLDER/<case>/.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="case", help=", ".join(CASES))
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in CASES]:
        parser.error(f"no such case: {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as scratch:
        runner = build(Path(scratch))
        for name in args.names or CASES:
            truth = capture(CASES[name], runner, args.folder / name)
            print("captured", name, truth["off_from_eager"], flush=True)


if __name__ == "__main__":
    main()

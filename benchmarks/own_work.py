"""What `locate` itself costs on a model of 200 MB: its CPU time, and the bytes that a search stores.

Its own time leaves out what any test would cost: the target's work, one export and one run of the eager model.
The target is the exported program's own module, with one layer's weight scaled, so the search must find that layer.
"""

import statistics
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import inspector

REPEATS = 5


class TimedTarget:
    backend = "torch on cpu"  # as targets.eager() says, so that its precision need not be found out

    def __init__(self, weight):
        self.weight, self.seconds = weight, 0.0

    def __call__(self, program):
        start = time.process_time()
        if self.weight:
            program.state_dict[self.weight].data[::2] *= 1.5
        module = program.module()
        self.seconds += time.process_time() - start

        def run(*inputs):
            start = time.process_time()
            outputs = module(*inputs)
            self.seconds += time.process_time() - start
            return outputs

        run.backend = self.backend
        return run


def perceptron():
    layers = [layer for _ in range(12) for layer in (nn.Linear(2048, 2048), nn.GELU())]
    for layer in layers[::2]:
        nn.init.kaiming_normal_(layer.weight)  # or the signal would die away in so deep a stack
    return nn.Sequential(*layers), torch.randn(16, 2048), "12"


def encoder():
    layer = nn.TransformerEncoderLayer(768, 12, 3072, batch_first=True)
    return nn.TransformerEncoder(layer, 7), torch.randn(1, 64, 768), "layers.3.linear1"


def own_seconds(model, x, layer, folder):
    target, start = TimedTarget(layer and f"{layer}.weight"), time.process_time()
    diagnosis = inspector.locate(model, x, on=target, folder=folder)
    seconds = time.process_time() - start - target.seconds
    found = [layer in layers for layers in diagnosis.culprits["layers"]]
    assert found == [True] if layer else diagnosis.verdict == "healthy", diagnosis
    return seconds


def unavoidable_seconds(model, x):
    start = time.process_time()
    with torch.no_grad():
        model(x)
        torch.export.export(model, (x,))
    return time.process_time() - start


def main():
    print("| Model | MB | Search | Own seconds | MB stored |\n|---|---|---|---|---|")
    inspector.locate(nn.Linear(2, 2), torch.ones(2), on=TimedTarget("weight"))  # for the imports
    for make in (perceptron, encoder):
        torch.manual_seed(0)
        model, x, layer = make()
        size = sum(weight.nbytes for weight in model.eval().parameters()) / 1e6
        unavoidable = statistics.median(unavoidable_seconds(model, x) for _ in range(REPEATS))
        for name, faulty, is_kept in (
            ("sound", None, False),
            ("one fault", layer, False),
            ("with folder=", layer, True),
        ):
            with tempfile.TemporaryDirectory() as root:
                times = [own_seconds(model, x, faulty, f"{root}/{n}" if is_kept else None) for n in range(REPEATS)]
                stored = sum(file.stat().st_size for file in Path(root).glob("0/**/*") if file.is_file()) / 1e6
            own = statistics.median(times) - unavoidable
            print(f"| {make.__name__} | {size:.0f} | {name} | {own:.2f} | {stored:.0f} |")


if __name__ == "__main__":
    main()

"""Is a verdict ever wrong? Sound runs and faults of every size, on targets of every arithmetic.

`verdicts.py run` adds to build/verdicts.jsonl the trials that it lacks, and `verdicts.py score` prints the table.
The witness is the distance of the target's plain output from the model's in float64. That of the sound run is the
target's rounding. A fault counts if it makes the output wrong by ten times that.
"""

import argparse
import copy
import json
import random
import sys
import tempfile
import time
import warnings
from functools import cache

import pandas as pd
import torch
from architectures import model_and_input
from cases import ROOT
from torch import nn

import inspector
from inspector import targets

sys.path.insert(0, str(ROOT / "tests" / "support"))

from narrow_targets import in_bfloat16

RESULTS = ROOT / "build" / "verdicts.jsonl"
# For each target, the exponents between which a fault's size is drawn, and the error that the manual calls a finding.
TARGETS = {
    "own float32": (-5, -1, 1e-4),
    "ONNX Runtime": (-5, -1, 1e-4),
    "XNNPACK float32": (-5, -1, 1e-4),
    "eager float16": (-2.5, 0, 0.02),
    "XNNPACK float16": (-2.5, 0, 0.02),
    "eager bfloat16": (-1.7, 0.3, 0.05),
    "compiled bfloat16": (-1.7, 0.3, 0.05),
    "own bfloat16": (-1.7, 0.3, 0.1),
    "own truncating": (-1.7, 0.3, 0.1),
    "XNNPACK int8": (-0.7, 0.3, 0.1),
}
FAULTS = ("layer scaled", "channel scaled", "noise")
SURROUNDINGS = ("none", "none", "mask", "large head")
WRONG = 10


class Surrounded(nn.Module):
    """Puts a model's output among far larger values."""

    def __init__(self, inner, kind, example):
        super().__init__()
        self.inner, self.kind, self.width = inner, kind, example.shape[-1]
        self.register_buffer("hidden", torch.rand(example.shape) < (0.8 if kind == "mask" else 0))
        self.register_buffer("large", 3000 * torch.rand(example.shape))

    def forward(self, x):
        y = self.inner(x)
        if self.kind == "large head":
            return torch.cat([y, self.large + y], -1)
        return y.masked_fill(self.hidden, -3e4) if self.kind == "mask" else y

    def own_part(self, output):
        return output[..., : self.width][~self.hidden].double()


@cache
def target_for(name):
    runtime, _, arithmetic = name.partition(" ")
    if runtime == "XNNPACK":
        from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

        return targets.executorch(partitioner=[XnnpackPartitioner()])
    if runtime == "eager":
        return targets.eager(dtype=getattr(torch, arithmetic))
    if runtime == "own":
        return (
            (lambda program: program.module()) if arithmetic == "float32" else in_bfloat16(arithmetic == "truncating")
        )
    return targets.compiled() if runtime == "compiled" else targets.onnxruntime()


def shipped(model, x, name):
    """The model and its input as the target is given them."""
    if name in ("XNNPACK float16", "compiled bfloat16"):
        dtype = getattr(torch, name.split()[1])
        return copy.deepcopy(model).to(dtype), x.to(dtype) if x.is_floating_point() else x
    if name != "XNNPACK int8":
        return model, x
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xq
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    quantizer, config = xq.XNNPACKQuantizer(), xq.get_symmetric_quantization_config(is_per_channel=True)
    if x.ndim == 4 and model.kind == "none":
        quantizer.set_global(config)
    else:  # it would quantize masks and positions too
        for operator in (torch.ops.aten.linear.default, torch.ops.aten.conv2d.default):
            quantizer.set_operator_type(operator, config)
    observed = prepare_pt2e(torch.export.export(copy.deepcopy(model), (x,)).module(), quantizer)
    observed(x)
    return convert_pt2e(observed), x


def matrices(model, x):
    program = torch.export.export(model, (x,))
    keys = program.graph_signature.inputs_to_parameters | program.graph_signature.inputs_to_buffers
    read = [keys[node.name] for node in program.graph.nodes if node.name in keys and node.users]
    return [key for key in read if ("weight" in key or "frozen" in key) and program.state_dict[key].ndim > 1]


def faulty(target, key, fault, size, seed):
    def plant(weight):
        generator, values = torch.Generator().manual_seed(seed), weight.float()
        if fault == "layer scaled":
            values = values * (1 - size)
        elif fault == "channel scaled":
            values = values.clone()
            values[seed % len(values)] *= 1 - 4 * size
        else:
            values = values + size * values.std() * torch.randn(values.shape, generator=generator)
        return values if weight.is_floating_point() else values.round().clamp(-127, 127)

    def spoilt(program):
        if key in program.state_dict:
            program.state_dict[key].data.copy_(plant(program.state_dict[key].data))
        return target(program)

    return spoilt


def trial(model, x, target, error_of):
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        plain = inspector.capture(model, x, folder, on=target)
        row = {"error": error_of(plain.outputs()[0]), "untapped": plain.diagnose().verdict}
    diagnosis = inspector.locate(model, x, on=target)
    stages = sorted(set(diagnosis.findings["stage"]))
    return row | {
        "locate": diagnosis.verdict,
        "stages": stages,
        "seconds": time.perf_counter() - start,
        "text": repr(diagnosis),
    }


def trials(name, target_name, seed, faults):
    chooser = random.Random(f"{name} {target_name} {seed}")
    inner, x = model_and_input(name, seed)
    model = Surrounded(inner, chooser.choice(SURROUNDINGS), inner(x)).eval()
    exact = model.own_part(copy.deepcopy(model).double()(x.double() if x.is_floating_point() else x))

    def error_of(output):
        return float(((model.own_part(output) - exact).norm() / exact.norm()).nan_to_num(9, 9))

    subject, target = shipped(model, x, target_name), target_for(target_name)
    sound = trial(*subject, target, error_of)
    yield {"fault": "none", "surroundings": model.kind, "rounding": sound["error"]} | sound
    for _ in range(faults):
        key, fault = chooser.choice(matrices(*subject)), chooser.choice(FAULTS)
        size = 10 ** chooser.uniform(*TARGETS[target_name][:2])
        row = trial(*subject, faulty(target, key, fault, size, chooser.randrange(1000)), error_of)
        yield {
            "fault": fault,
            "surroundings": model.kind,
            "weight": key,
            "size": size,
            "rounding": sound["error"],
        } | row


def results():
    return [json.loads(line) for line in RESULTS.read_text().splitlines()] if RESULTS.exists() else []


@torch.no_grad()
def run(arguments):
    RESULTS.parent.mkdir(exist_ok=True)
    for name in arguments.models:
        for target in arguments.targets:
            key = {"model": name, "target": target, "seed": arguments.seed}
            if any(key.items() <= row.items() for row in results()):
                continue
            rows = []
            try:
                for row in trials(name, target, arguments.seed, arguments.faults):
                    rows.append(key | row)
                    print({column: value for column, value in rows[-1].items() if column != "text"}, flush=True)
            except Exception as error:  # a toolchain refuses some models, in any way
                rows.append(key | {"skipped": f"{type(error).__name__}: {error}"[:300]})
                print(rows[-1], flush=True)
            with RESULTS.open("a") as file:
                file.writelines(json.dumps(row) + "\n" for row in rows)


def marks(row):
    is_sound, is_wrong = row["fault"] == "none", row["fault"] != "none" and row["error"] > WRONG * row["rounding"]
    is_right = is_sound and row["error"] <= TARGETS[row["target"]][2]
    return {
        "target": row["target"],
        "sound": is_right,
        "false alarms": is_right and "faulty" in (row["locate"], row["untapped"]),
        "inconclusive": is_right and row["locate"] == "inconclusive",
        "inconclusive untapped": is_right and row["untapped"] == "inconclusive",
        "off unaided": is_sound and not is_right,
        "wrong": is_wrong,
        "false passes": is_wrong and row["locate"] == "healthy",
        "undecided": is_wrong and row["locate"] == "inconclusive",
        "false passes untapped": is_wrong and row["untapped"] == "healthy",
        "smaller": not is_sound and not is_wrong,
        "smaller found": not is_sound and not is_wrong and row["locate"] == "faulty",
    }


def score(arguments):
    rows = [row for row in results() if row["seed"] == arguments.seed]
    judged = [row for row in rows if "skipped" not in row]
    table = pd.DataFrame(map(marks, judged)).groupby("target").sum()
    table = table.reindex([name for name in TARGETS if name in table.index])
    table.loc["all"] = table.sum()
    print(table.to_markdown())
    for row in rows:
        notable = ("false alarms", "inconclusive", "off unaided", "false passes", "undecided", "false passes untapped")
        found = ["skipped"] if "skipped" in row else [name for name in notable if marks(row)[name]]
        if found:
            print("\n", found, {column: value for column, value in row.items() if column != "text"})
            print(row.get("text", "") if arguments.verbose else "")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=("run", "score"))
    parser.add_argument("--models", nargs="+", default=("mobile", "unet", "llama", "encoder", "speech", "perceptron"))
    parser.add_argument("--targets", nargs="+", default=list(TARGETS))
    parser.add_argument("--faults", type=int, default=3, help="for each model and target")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="print the diagnoses too")
    parsed = parser.parse_args()
    {"run": run, "score": score}[parsed.work](parsed)

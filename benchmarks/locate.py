"""Faults planted in a backend: how many does locate() pin to three layers or fewer, and what else does it blame?

`locate.py run` adds to build/locate.jsonl the trials that it lacks, `locate.py score` prints the table, and
`locate.py time` times locate on ResNet-50 beside one export and lowering.
"""

import argparse
import json
import os
import random
import sys
import time
from functools import cache

import pandas as pd
import torch
from cases import ROOT
from tabulate import tabulate
from torch import nn
from torch.utils._pytree import tree_leaves

import inspector
from inspector import targets
from inspector.models.torch.programs import flattened, functional, with_outputs

sys.path[:0] = [str(ROOT / "tests" / "support" / "capturing"), str(ROOT / "tests" / "support")]

from backend_faults import FAULTS, faulty, module_of, planted  # noqa: E402

os.environ["CI"] = "true"  # OpenVINO then sends no usage statistics

RESULTS = ROOT / "build" / "locate.jsonl"
SMALL, PRETRAINED = ("residual", "mobile", "encoder", "llama"), ("resnet50", "minilm")
BACKENDS = ("XNNPACK float32", "XNNPACK float16", "XNNPACK int8", "OpenVINO", "ONNX Runtime", "torch.compile")
INERT = 1e-5  # a change in the float32 output that is only rounding, as from a key's bias, which softmax cancels
BROKEN = 1  # a relative error that no rounding explains
SENTENCE = "A fault in one layer of a deep model makes every layer after it wrong, so the first is hard to find."


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv1, self.conv2 = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))
        self.bn1, self.bn2, self.act1, self.act2 = nn.BatchNorm2d(width), nn.BatchNorm2d(width), nn.ReLU(), nn.ReLU()
        for norm in (self.bn1, self.bn2):
            nn.init.normal_(norm.bias, std=0.3)

    def forward(self, x):
        return self.act2(x + self.bn2(self.conv2(self.act1(self.bn1(self.conv1(x))))))


class FirstOutput(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x, return_dict=False)[0]


def model_and_inputs(name: str, seed: int) -> tuple[nn.Module, tuple]:
    import transformers
    import zoo

    torch.manual_seed(seed)
    if name == "residual":
        blocks = [Residual(16) for _ in range(4)]
        head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10)
        return nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), *blocks, *head), (torch.randn(1, 3, 32, 32),)
    if name == "resnet50":
        model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
        return FirstOutput(model), (nn.functional.interpolate(torch.randn(1, 3, 28, 28), 224, mode="bicubic"),)
    if name == "minilm":
        hub_name = "sentence-transformers/all-MiniLM-L6-v2"
        tokens = transformers.AutoTokenizer.from_pretrained(hub_name)(SENTENCE, return_tensors="pt").input_ids
        return FirstOutput(transformers.AutoModel.from_pretrained(hub_name)), (tokens,)
    model, (inputs,) = zoo.MODELS[name]()
    return model, inputs


def prepared(name: str, backend: str, seed: int) -> tuple[nn.Module, tuple]:
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xq
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    model, inputs = model_and_inputs(name, seed)
    model.eval()
    if backend.endswith("float16"):
        return model.half(), tuple(one.half() if one.is_floating_point() else one for one in inputs)
    if backend.endswith("int8"):
        quantizer, config = xq.XNNPACKQuantizer(), xq.get_symmetric_quantization_config(is_per_channel=True)
        if name in ("minilm", "llama", "encoder"):  # it would quantize their masks and positions too
            quantizer.set_operator_type(torch.ops.aten.linear.default, config)
        else:
            quantizer.set_global(config)
        observed = prepare_pt2e(torch.export.export(model, inputs).module(), quantizer)
        observed(*inputs)
        model = convert_pt2e(observed)
    return model, inputs


@cache
def target_for(backend: str):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir.backend.backend_details import CompileSpec

    if backend == "OpenVINO":
        from executorch.backends.openvino.partitioner import OpenvinoPartitioner

        return targets.executorch(partitioner=[OpenvinoPartitioner([CompileSpec("device", b"CPU")])])
    if backend.startswith("XNNPACK"):
        return targets.executorch(partitioner=[XnnpackPartitioner()])
    return targets.onnxruntime() if backend == "ONNX Runtime" else targets.compiled()


def output_error(program, inputs: tuple, plant, name: str) -> float:
    """What the fault does to the model's output in plain torch. That is the witness that it is a fault at all."""
    with torch.no_grad():
        sound = with_outputs(program, [], {}).module()(*inputs)[0].double()
        changed = planted(with_outputs(program, [], {}), plant, name).module()(*inputs)[0].double()
    return float((changed - sound).norm() / sound.norm())


def device_error(model, inputs: tuple, target) -> float:
    """Of a run with nothing planted, against eager torch. It shows whether the runtime has a bug of its own."""
    with torch.no_grad():
        outputs = tree_leaves(target(torch.export.export(model, inputs))(*inputs))
        actual, expected = torch.as_tensor(outputs[0]).double(), model(*inputs).double()
    return float((actual - expected).norm() / expected.norm())


def exported(model, inputs: tuple):
    with torch.no_grad():
        return functional(flattened(torch.export.export(model, inputs)))


def in_functional_form(target):
    """A fault is planted by its node's name, which must be the same in the plain run as with taps."""
    return lambda program: target(functional(program))


def trial(model, inputs, witness, backend: str, fault: str, chooser: random.Random) -> dict:
    """With no module if the fault nowhere changes the output of the `witness`, a program with its inputs."""
    program = witness[0]
    target, row = target_for(backend), {"module": None}
    if fault != "none":
        places, plant = FAULTS[fault]
        nodes = places(program)
        effects = ((node, output_error(*witness, plant, node.name)) for node in chooser.sample(nodes, len(nodes))[:4])
        node, error = next((pair for pair in effects if pair[1] > INERT), (None, 0))
        if node is None:
            return row
        target, row = (
            in_functional_form(faulty(target, plant, node.name)),
            {"module": module_of(node), "output_error": error},
        )
    else:
        row["output_error"] = device_error(model, inputs, target)
    start = time.perf_counter()
    diagnosis = inspector.locate(model, inputs, on=target)
    return row | {
        "seconds": time.perf_counter() - start,
        "verdict": diagnosis.verdict,
        "culprits": diagnosis.culprits["layers"].tolist(),
        "stages": diagnosis.findings["stage"].tolist(),
        "text": repr(diagnosis),
    }


def results() -> list[dict]:
    return [json.loads(line) for line in RESULTS.read_text().splitlines()] if RESULTS.exists() else []


def run(arguments: argparse.Namespace) -> None:
    RESULTS.parent.mkdir(exist_ok=True)
    for name in arguments.models:
        for backend in arguments.backends:
            model, inputs = prepared(name, backend, arguments.seed)
            exact = prepared(name, BACKENDS[0], arguments.seed) if backend.endswith("float16") else (model, inputs)
            witness = exported(*exact), exact[1]
            for fault in arguments.faults:
                key = {"model": name, "backend": backend, "fault": fault, "seed": arguments.seed}
                if not any(key.items() <= row.items() for row in results()):
                    row = key | trial(model, inputs, witness, backend, fault, random.Random(str(key)))
                    with RESULTS.open("a") as file:
                        file.write(json.dumps(row) + "\n")
                    print({column: value for column, value in row.items() if column != "text"}, flush=True)


def own_bugs(row: dict) -> list:
    """The culprits of the same model and backend with nothing planted, if plain torch shows that run to be broken."""
    same = (one for one in results() if all(one[key] == row[key] for key in ("model", "backend", "seed")))
    return next((one["culprits"] for one in same if one["fault"] == "none" and not one["output_error"] < BROKEN), [])


def scored(row: dict) -> dict:
    hits = [layers for layers in row["culprits"] if row["module"] in layers]
    true_alarms = [layers for layers in row["culprits"] if layers in own_bugs(row) and layers not in hits]
    is_sound = row["fault"] == "none" and row["output_error"] < BROKEN
    is_own_bug = row["fault"] == "none" and not is_sound
    return {
        "backend": row["backend"],
        "sound runs": is_sound,
        "healthy": is_sound and row["verdict"] == "healthy",
        "faults": row["fault"] != "none",
        "of those, pretrained": row["fault"] != "none" and row["model"] in PRETRAINED,
        "found": bool(hits),
        "pinned": any(len(layers) <= 3 for layers in hits),
        "false alarms": 0 if is_own_bug else len(row["stages"]) - len(hits) - len(true_alarms),
        "the runtime's own bugs": is_own_bug,
    }


def score(arguments: argparse.Namespace) -> None:
    rows = [row for row in results() if "verdict" in row and row["seed"] == arguments.seed]
    table = pd.DataFrame(map(scored, rows)).groupby("backend").sum().reindex(BACKENDS)
    table.loc["all"] = table.sum()
    print(tabulate(table, headers="keys", tablefmt="github"))
    for row, marks in zip(rows, map(scored, rows), strict=True):
        if marks["false alarms"] or not (marks["pinned"] or marks["healthy"]):
            print(
                "\n",
                *(row.get(key) for key in ("model", "backend", "fault", "module", "output_error")),
                "\n",
                row["text"],
            )


def timed(arguments: argparse.Namespace) -> None:
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower

    model, inputs = prepared("resnet50", BACKENDS[0], arguments.seed)
    places, plant = FAULTS["weight packing"]
    target = in_functional_form(faulty(target_for(BACKENDS[0]), plant, places(exported(model, inputs))[25].name))

    def lower() -> None:
        program = torch.export.export(model, inputs)
        to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()]).to_executorch()

    for label, work in [
        ("export and lowering", lower),
        ("locate", lambda: inspector.locate(model, inputs, on=target)),
    ] * 2:
        start = time.perf_counter()
        work()
        print(f"{label}: {time.perf_counter() - start:.1f} s", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=("run", "score", "time"))
    parser.add_argument("--models", nargs="+", default=(*SMALL, *PRETRAINED))
    parser.add_argument("--backends", nargs="+", default=BACKENDS)
    parser.add_argument("--faults", nargs="+", default=("none", *FAULTS))
    parser.add_argument("--seed", type=int, default=2)
    parsed = parser.parse_args()
    {"run": run, "score": score, "time": timed}[parsed.work](parsed)

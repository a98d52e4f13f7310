"""Generated models on two GPU backends. Is every real disagreement pinned, and every agreement healthy?

`gpu_sweep.py run FIRST LAST` adds the models with those seeds to build/gpu_sweep.jsonl, and `score FIRST LAST` prints
the table. The witness is the distance of the plain run's output from the model's in float64. It is counted in
roundings: one is the distance of PyTorch's own result in the target's type, or that type's roundoff if that is more.
For a disagreement it also runs ever longer parts of the model. The first that disagrees ends in the culprit.
"""

import argparse
import copy
import json
import logging
import os
import random
import sys
import warnings
from functools import cache

import pandas as pd
import torch
from cases import ROOT
from torch import nn
from torch.nn import functional

import inspector
from inspector import targets

sys.path.insert(0, str(ROOT / "tests" / "support"))

from tflite_models import on_interpreter

RESULTS = ROOT / "build" / "gpu_sweep.jsonl"
AGREES, DISAGREES = 10, 100  # roundings. Between the two, either verdict is right
SIZES = (1, 2, 3, 4, 5, 7, 8, 12, 16, 33)
TARGETS = {
    "LiteRT float32": torch.float32,
    "LiteRT float16": torch.float16,
    "LiteRT float16, from the file": torch.float16,
    "WebGPU float32": torch.float32,
    "WebGPU float16": torch.float16,
}


class Apply(nn.Module):
    def __init__(self, name, function, constant=None):
        super().__init__()
        self.name, self.function = name, function
        self.register_buffer("constant", constant)

    def forward(self, x):
        return self.function(x) if self.constant is None else self.function(x, self.constant)

    def __repr__(self):
        return self.name


def candidates(draw, shape):
    """The layers that can follow a tensor of this shape. Each is made only if it is chosen."""
    rank, axis, other = len(shape), draw.randrange(len(shape)), draw.randrange(len(shape))
    size, width, kept = shape[axis], draw.choice(SIZES), draw.random() < 0.5 or rank == 1
    order, pads = draw.sample(range(rank), rank), [0, 0] * (rank - 1 - axis) + [draw.randrange(3), draw.randrange(1, 4)]
    broadcast = [one if draw.random() < 0.6 else 1 for one in shape][draw.randrange(rank) :]
    kernel, stride, mode = draw.choice((1, 2, 3)), draw.choice((1, 2)), draw.choice(("nearest", "bilinear"))
    plain = {
        **{
            name: getattr(functional, name)
            for name in ("gelu", "silu", "elu", "relu6", "hardswish", "softplus", "mish")
        },
        **{name: getattr(torch, name) for name in ("tanh", "sigmoid", "sin", "cos", "abs", "square", "erf")},
        "leaky_relu": functional.leaky_relu,
        "exp": lambda x: x.clamp(max=4).exp(),
        "log": lambda x: (x.abs() + 0.1).log(),
        "rsqrt": lambda x: (x.square() + 0.1).rsqrt(),
        "pow": lambda x: (x.abs() + 0.1) ** 1.7,
        "divide": lambda x: x / (x.abs() + 1),
        "where": lambda x: torch.where(x > 0, x, x.sin()),
        f"pad {pads}": lambda x: functional.pad(x, pads),
        f"softmax {axis}": lambda x: x.softmax(axis),
        f"log_softmax {axis}": lambda x: x.log_softmax(axis),
        f"sum {axis} {kept}": lambda x: x.sum(axis, kept),
        f"mean {axis} {kept}": lambda x: x.mean(axis, kept),
        f"amax {axis} {kept}": lambda x: x.amax(axis, kept),
        f"centre {axis}": lambda x: x - 0.5 * x.mean(axis, True),
        f"cumsum {axis}": lambda x: x.cumsum(axis),
        f"flip {axis}": lambda x: x.flip(axis),
        f"roll {axis}": lambda x: x.roll(1, axis),
        f"cat {axis}": lambda x: torch.cat([x, x.tanh()], axis),
        f"stack {axis}": lambda x: torch.stack([x, -2 * x], axis) if rank < 5 else x + 1,
        f"slice {axis}": lambda x: x.narrow(axis, size // 3, size - size // 3),
        f"every second {axis}": lambda x: x[(slice(None),) * axis + (slice(None, None, 2),)],
        f"repeat {axis}": lambda x: x.repeat([2 if at == axis else 1 for at in range(rank)]),
        f"permute {order}": lambda x: x.permute(order),
        f"flatten {axis} {other}": lambda x: x.flatten(min(axis, other), max(axis, other)),
        f"normalize {axis}": lambda x: functional.normalize(x + 3, dim=axis),
        "add a row": lambda x: x + x[0],
    }
    if rank > 1:
        plain["gram"] = lambda x: x @ x.transpose(-1, -2) / shape[-1]
        plain["attention"] = lambda x: functional.scaled_dot_product_attention(x, x.sin(), x)
    if rank == 4:
        plain[f"resize {mode}"] = lambda x: functional.interpolate(x, scale_factor=1.5, mode=mode)
        plain["reflect"] = lambda x: functional.pad(x, (1, 1, 1, 1), "reflect")
    made = [lambda pair=pair: Apply(*pair) for pair in plain.items()]
    made += [
        lambda: Apply(f"add {broadcast}", torch.add, torch.randn(broadcast)),
        lambda: Apply(f"mul {broadcast}", torch.mul, torch.randn(broadcast)),
        lambda: Apply(f"maximum {broadcast}", torch.maximum, torch.randn(broadcast)),
        lambda: Apply(f"index {axis}", lambda x, at: x.index_select(axis, at), torch.randint(size, (3,))),
        *[lambda: nn.Linear(shape[-1], width)] * 4,
    ]
    if shape[-1] > 3:
        made += [lambda: nn.LayerNorm(shape[-1]), lambda: nn.RMSNorm(shape[-1], eps=1e-3)]
    if rank == 3:
        made += [lambda: nn.Conv1d(shape[1], width, kernel, stride, kernel // 2), lambda: nn.PReLU(shape[1])]
    if rank == 4:
        made += [
            *[lambda: nn.Conv2d(shape[1], width, kernel, stride, kernel // 2)] * 2,
            lambda: nn.Conv2d(shape[1], 2 * shape[1], 3, padding=stride, dilation=stride, groups=shape[1]),
            lambda: nn.ConvTranspose2d(shape[1], width, kernel, stride),
            lambda: nn.MaxPool2d(kernel, stride, kernel // 2),
            lambda: nn.AvgPool2d(kernel, stride, kernel // 2, count_include_pad=kept),
            lambda: nn.GroupNorm(1, shape[1]),
        ]
    return made


def generated(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    x = torch.randn([draw.choice(SIZES[:-1]) for _ in range(draw.choice((2, 3, 3, 3, 4, 4, 4, 5)))])
    layers, y = [], x
    while len(layers) < 5:
        layer = draw.choice(candidates(draw, y.shape))()
        try:
            result = layer(y)
        except RuntimeError:  # the tensor is too small for it
            continue
        if 1 < result.numel() < 200_000 and result.std() > 0:
            layers.append(layer)
            y = result
    return nn.Sequential(*layers).eval(), x


@cache
def target_for(name):
    if name.startswith("WebGPU"):
        return targets.onnxruntime(providers=["WebGpuExecutionProvider"])
    return targets.litert(accelerator="gpu", dtype=TARGETS[name])


def shipped(model, x, name):
    """What `locate` is given."""
    if name == "WebGPU float16":
        return copy.deepcopy(model).half(), x.half()
    if name.endswith("file"):
        import litert_torch

        return litert_torch.convert(model, (x,)).model_content(), x
    return model, x


def roundings_off(model, subject, x, name, output):
    """A file is not to blame for its converter."""
    exact, dtype = copy.deepcopy(model).double()(x.double()), TARGETS[name]
    own = copy.deepcopy(model).to(dtype)(x.to(dtype))
    if isinstance(subject, bytes):
        right = torch.from_numpy(on_interpreter(subject, "BUILTIN_WITHOUT_DEFAULT_DELEGATES")(x)[0]).double()
        exact, own = right, own - exact + right
    if output.shape != exact.shape or output.dtype != (dtype if name.startswith("WebGPU") else x.dtype):
        return 1e9
    error, rounding = (float(((one - exact).norm() / exact.norm()).nan_to_num(1e9, 1e9)) for one in (output, own))
    return error / max(rounding, torch.finfo(dtype).eps / 2)


def first_to_disagree(model, x, name):
    for end in range(1, len(model)):
        if torch.equal(model[:end](x), x):  # a model with no operator is a bug of its own
            continue
        subject, given = shipped(model[:end].eval(), x, name)
        try:
            program = subject if isinstance(subject, bytes) else torch.export.export(subject, (given,))
            if roundings_off(model[:end], subject, x, name, target_for(name)(program)(given)[0]) > DISAGREES:
                return end - 1
        except inspector.InspectorError:  # the GPU takes nothing of so short a model
            continue
    return len(model) - 1


def trial(model, x, name):
    plain = []

    def watched(program):
        """Its first function is the plain run's."""
        function = target_for(name)(program)
        if not plain:
            plain.append(None)
            plain[0] = function(given)[0]
        return function

    try:
        subject, given = shipped(model, x, name)
        diagnosis = inspector.locate(subject, given, on=watched)
    except Exception as error:  # a converter refuses some models, in any way
        return {"skipped": f"{type(error).__name__}: {error}"[:300]}
    if not plain or plain[0] is None:
        return {"skipped": " ".join(diagnosis.findings["evidence"])[:300]}
    off = roundings_off(model, subject, x, name, plain[0])
    return {
        "off": off,
        "verdict": diagnosis.verdict,
        "witness": first_to_disagree(model, x, name) if off > DISAGREES else None,
        "named": diagnosis.findings[["module", "op", "cause"]].astype(object).where(pd.notna, None).to_numpy().tolist(),
        "text": repr(diagnosis),
    }


def results():
    return [json.loads(line) for line in RESULTS.read_text().splitlines()] if RESULTS.exists() else []


@torch.no_grad()
def run(arguments):
    RESULTS.parent.mkdir(exist_ok=True)
    done = {(row["seed"], row["target"]) for row in results()}
    for seed in range(arguments.first, arguments.last + 1):
        model, x = generated(seed)
        for name in (name for name in arguments.targets if (seed, name) not in done):
            row = {"seed": seed, "target": name, "model": f"{list(x.shape)} {list(model)}"} | trial(model, x, name)
            with RESULTS.open("a") as file:
                file.write(json.dumps(row) + "\n")


def marks(row):
    agrees, disagrees = row["off"] <= AGREES, row["off"] > DISAGREES
    modules = [module for module, _, _ in row["named"]]
    return {
        "target": row["target"],
        "agree": agrees,
        "false alarms": agrees and row["verdict"] == "faulty",
        "inconclusive": agrees and row["verdict"] == "inconclusive",
        "disagree": disagrees,
        "not found": disagrees and row["verdict"] != "faulty",
        "other layer": disagrees and row["verdict"] == "faulty" and str(row["witness"]) not in modules,
        "between": not agrees and not disagrees,
    }


def score(arguments):
    rows = [row for row in results() if arguments.first <= row["seed"] <= arguments.last]
    judged = [row for row in rows if "skipped" not in row]
    table = pd.DataFrame(map(marks, judged)).groupby("target").sum()
    table["not run"] = pd.Series([row["target"] for row in rows if "skipped" in row]).value_counts()
    table.loc["all"] = table.sum()
    print(table.fillna(0).astype(int).to_markdown())
    for row in rows:
        found = ["skipped"] if "skipped" in row else [name for name, is_so in marks(row).items() if is_so is True]
        if found != ["agree"]:
            print("\n", found, {column: value for column, value in row.items() if column != "text"})
            print(row.get("text", "") if arguments.verbose else "", end="")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    os.environ["LITERT_TORCH_SHOW_PROGRESS"] = "no"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=("run", "score"))
    parser.add_argument("first", type=int)
    parser.add_argument("last", type=int)
    parser.add_argument("--targets", nargs="+", default=list(TARGETS))
    parser.add_argument("--verbose", action="store_true", help="print the diagnoses too")
    parsed = parser.parse_args()
    {"run": run, "score": score}[parsed.work](parsed)

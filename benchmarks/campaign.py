"""Seeded faults and healthy runs on the real runtime: how many does diagnose() find, and what else does it blame?

`campaign.py capture` makes the dumps in build/campaign and needs ExecuTorch; `campaign.py score` judges them.
The record always describes the sound model. The device runs the same graph with one layer's weights changed.
"""

import argparse
import copy
import json
import random
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import pandas as pd
import torch
from cases import ROOT
from tabulate import tabulate

import inspector

sys.path.insert(0, str(ROOT / "tests" / "support" / "capturing"))

ARCHITECTURES = ("mobile", "unet", "llama", "encoder", "speech", "perceptron", "gru")
SETTINGS = [(backend, precision) for precision in ("float", "static", "dynamic") for backend in ("cpu", "xnnpack")]

# name -> what it does to a weight, given a channel
FAULTS = {
    "negate a channel": lambda weight, channel: weight[channel].neg_(),
    "zero a channel": lambda weight, channel: weight[channel].zero_(),
    "scale by 0.8": lambda weight, _: scale(weight, 0.8),
    "rotate the channels": lambda weight, _: weight.copy_(weight.roll(1, 0)),
    "negate all": lambda weight, _: weight.neg_(),
}
LARGE = ("rotate the channels", "negate all")
SIZES = (1e-6, 3e-6, 1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1, 3e-1)


@dataclass
class Trial:
    architecture: str
    backend: str
    precision: str
    fault: str | None = None
    modules: tuple[str, ...] = ()
    size: float | None = None


def scale(weight: torch.Tensor, factor: float) -> None:
    weight.copy_(weight * factor if weight.is_floating_point() else (weight * factor).round())


def export(architecture: str, precision: str, seed: int):
    """The graph to lower, and the inputs. A quantized one is calibrated on other inputs than it runs."""
    import zoo
    from capture import quantize

    torch.manual_seed(seed)
    model, (inputs,) = zoo.MODELS[architecture]()
    _, (calibration,) = zoo.MODELS[architecture]()
    if precision != "float":
        model = quantize(model.eval(), calibration, dynamic=precision == "dynamic")
    else:
        model.eval()
    return torch.export.export(model, inputs), inputs


def layers(program) -> list[tuple[str, str]]:
    """The module and the weight's key of each convolution and linear layer, in order."""
    signature = program.graph_signature
    keys, found = signature.inputs_to_parameters | signature.inputs_to_buffers, []
    for node in program.graph.nodes:
        if any(name in str(node.target) for name in ("aten.conv", "aten.linear", "aten.gru")):
            weight = node.args[2][0] if "gru" in str(node.target) else node.args[1]
            weight = weight.args[0] if "dequantize" in str(weight.target) else weight
            if weight.name in keys:
                found.append((list(node.meta["nn_module_stack"].values())[-1][0], keys[weight.name]))
    return found


def run(sound, inputs, trial: Trial, changes: dict, folder: Path) -> None:
    from capture import shorten_source_paths
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
    from executorch.runtime import Runtime

    twin = copy.deepcopy(sound)
    with torch.no_grad():
        for key, change in changes.items():
            change(twin.state_dict[key])
    program = to_edge_transform_and_lower(
        twin,
        partitioner=[XnnpackPartitioner()] if trial.backend == "xnnpack" else [],
        compile_config=EdgeCompileConfig(_check_ir_validity=False),
        generate_etrecord=not changes,
    ).to_executorch()
    loaded = Runtime.get().load_program(program.buffer, enable_etdump=True, debug_buffer_size=4 << 20)
    loaded.load_method("forward").execute(inputs)
    folder.mkdir(parents=True)
    loaded.write_etdump_result_to_file(str(folder / "model.etdp"), str(folder / "debug.bin"))
    if not changes:
        program.get_etrecord().save(folder.parent / "model.etrecord")
        shorten_source_paths(folder.parent / "model.etrecord")
        torch.save(inputs, folder.parent / "inputs.pt")
    (folder / "trial.json").write_text(json.dumps(asdict(trial)))


def trials(sound, setting: tuple[str, str, str], seed: int) -> Iterator[tuple[Trial, dict]]:
    """The healthy run; two lone faults; a large early one that a later one must not hide behind."""
    chance, candidates = random.Random(f"{setting} {seed}"), layers(sound)
    yield Trial(*setting), {}

    def planted(*faults: tuple[str, tuple[str, str]]) -> tuple[Trial, dict]:
        changes = {}
        for name, (_, key) in faults:
            channel = chance.randrange(len(sound.state_dict[key]))
            changes[key] = lambda weight, name=name, channel=channel: FAULTS[name](weight, channel)
        return Trial(*setting, " + ".join(name for name, _ in faults), tuple(layer[0] for _, layer in faults)), changes

    for _ in range(2):
        yield planted((chance.choice(list(FAULTS)), chance.choice(candidates)))
    yield planted((chance.choice(LARGE), candidates[0]), (chance.choice(list(FAULTS)), chance.choice(candidates[1:])))
    if setting[0] == "perceptron":  # how small a fault can be seen: a bias off by a share of the layer's outputs
        for size in SIZES:
            key = next(key for key in sound.state_dict if key.endswith("2.bias"))
            yield Trial(*setting, "offset", ("2",), size), {key: lambda bias, size=size: bias.add_(size)}


def capture_all(root: Path, seed: int, architectures: list[str]) -> None:
    import executorch.kernels.quantized  # noqa: F401  (registers the out variants)

    for architecture in architectures:
        for backend, precision in SETTINGS:
            folder = root / f"{architecture}-{backend}-{precision}-{seed}"
            if folder.exists():
                continue
            try:
                sound, inputs = export(architecture, precision, seed)
                for index, (trial, changes) in enumerate(trials(sound, (architecture, backend, precision), seed)):
                    run(sound, inputs, trial, changes, folder / str(index))
            except Exception as error:
                print(f"{folder.name}: ExecuTorch cannot run it: {str(error).splitlines()[0][:120]}", flush=True)


def judge(path: Path) -> dict:
    trial, setting = json.loads(path.read_text()), path.parents[1]
    dump = inspector.load(path.parent, record=setting / "model.etrecord", inputs=setting / "inputs.pt")
    diagnosis = dump.diagnose()
    blamed = [set(row.modules) for row in diagnosis.culprits.itertuples()]
    planted = set(trial["modules"])
    # A fault is located if a culprit has no other layer with weights that it could lie in.
    weighted = set(dump.nodes().query("op.str.contains('convolution|linear|addmm|mm')")["module"])
    suspects = [set(layers) & (weighted | planted) for layers in diagnosis.culprits["layers"]]
    alone = {module for modules in suspects if len(modules) == 1 for module in modules}
    return trial | {
        "name": f"{setting.name}/{path.parent.name}",
        "planted": len(planted),
        "found": sum(any(module in modules for modules in blamed) for module in planted),
        "located": len(planted & alone),
        "false": sum(not modules & planted for modules in blamed)
        + int((diagnosis.findings["stage"] != "kernel").sum()),
        "verdict": diagnosis.verdict,
        "introduced": diagnosis.culprits["introduced"].max(),
    }


def score(root: Path) -> None:
    results = pd.DataFrame([judge(path) for path in sorted(root.glob("*/*/trial.json"))])
    sweep, results = results[results["size"].notna()], results[results["size"].isna()]
    results = results.assign(healthy=results["planted"] == 0)
    table = results.groupby(["precision", "backend"], sort=False)[
        ["healthy", "planted", "found", "located", "false"]
    ].sum()
    table.loc[("all", ""), :] = table.sum()
    seen = sweep[sweep["found"] > 0].sort_values("size").groupby(["precision", "backend"]).first()
    table = table.astype(int).join(seen[["size", "introduced"]]).reset_index()
    headers = [
        "precision",
        "backend",
        "healthy",
        "faults",
        "detected",
        "located",
        "false alarms",
        "least offset seen",
        "its error",
    ]
    rows = table.astype(object).where(table.notna(), None).values.tolist()
    print(tabulate(rows, headers, tablefmt="github", floatfmt=".0e"))
    short = results[(results["found"] < results["planted"]) | (results["false"] > 0)]
    short = pd.concat(
        [short, results[results["healthy"] & (results["verdict"] != "healthy")], sweep[sweep["false"] > 0]]
    )
    for row in short.drop_duplicates("name").itertuples():
        print(f"{row.name}: {row.fault} in {row.modules}: found {row.found}, false alarms {row.false}, {row.verdict}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=("capture", "score"))
    parser.add_argument("architectures", nargs="*", default=ARCHITECTURES)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    root = ROOT / "build" / "campaign" / str(arguments.seed)
    capture_all(root, arguments.seed, arguments.architectures) if arguments.step == "capture" else score(root)


if __name__ == "__main__":
    main()

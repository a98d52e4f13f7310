"""Each job at two sizes, ten times apart; and real language models, sound and with a fault."""

import json
import sys

from cases import case
from speed import measure
from tabulate import tabulate

import inspector

SIZES = [
    ("profile", "1.2 and 12 million events", "big_profile", "events_10x"),
    ("profile", "2,000 and 20,000 nodes", "nodes_2000", "nodes_20000"),
    ("diagnose", "2,000 and 20,000 nodes", "nodes_2000", "nodes_20000"),
    ("diagnose", "50 and 500 runs with tensors", "runs_50", "runs_500"),
    ("diagnose", "0.9 and 8 GB of tensors", "megabytes_800", "megabytes_8000"),
]
LANGUAGE_MODELS = ["distilgpt2", "distilgpt2_xnnpack", "smollm2", "smollm2_xnnpack"]


def cost(verb: str, name: str) -> tuple[float, float]:
    return measure([sys.executable, "-m", "inspector", verb, case(name)], 3)


def finding(name: str) -> str:
    planted = json.loads((case(name) / "truth.json").read_text())["culprits"]
    diagnosis = inspector.load(case(name)).diagnose()
    hits = sum(bool(set(layers) & set(planted)) for layers in diagnosis.culprits["layers"])
    false, unchecked = len(diagnosis.culprits) - hits, len(diagnosis.unchecked)
    return f"{diagnosis.verdict}: {hits} found, {false} false, {unchecked} unchecked"


def main() -> None:
    rows = [[verb, sizes, *cost(verb, small), *cost(verb, large)] for verb, sizes, small, large in SIZES]
    print(tabulate(rows, ["verb", "sizes", "small s", "small MB", "large s", "large MB"], "github", floatfmt=".1f"))
    # A child's peak memory starts from its parent's, so these come before this process loads anything.
    costs = [cost("diagnose", name) for name in LANGUAGE_MODELS]
    rows = [
        [name, *spent, finding(name), finding(f"{name}_fault")]
        for name, spent in zip(LANGUAGE_MODELS, costs, strict=True)
    ]
    print(tabulate(rows, ["model", "s", "MB", "sound", "with a fault"], "github", floatfmt=".1f"))


if __name__ == "__main__":
    main()

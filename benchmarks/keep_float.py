"""Dynamically quantized MiniLM on the real runtime: the time to rank its quantizers, and a prediction put to the test.

The suggested layers are left in float, the model is exported and run again, and its outputs are compared with
those of the float model in eager torch.
"""

import sys
import tempfile
import time
from pathlib import Path

import torch
from cases import ROOT
from tabulate import tabulate

import inspector

sys.path.insert(0, str(ROOT / "tests" / "support" / "capturing"))


def measured(folder: Path) -> tuple[float, float]:
    """The device's relative L2 error and 1 - cosine, without inspector's metrics."""
    actual = inspector.load(folder).outputs()[0].double().flatten()
    expected = torch.load(folder / "float_outputs.pt")[0].double().flatten()
    return float((actual - expected).norm() / expected.norm()), float(1 - torch.cosine_similarity(actual, expected, 0))


def trial(scratch: Path, text: bool) -> list[list[object]]:
    from quantized import minilm

    minilm(scratch / "int8", text=text)
    dump = inspector.load(scratch / "int8")
    start = time.perf_counter()
    count = len(dump.quantization())
    seconds = time.perf_counter() - start
    suggested = dump.suggest_float(layers=6)
    print(f"{dump.diagnose().verdict}; {count} quantizers in {seconds:.1f} s; keeping {', '.join(suggested['layer'])}")
    minilm(scratch / "kept", keep_float=set(suggested["layer"]), text=text)
    name, last = "text" if text else "random tokens", suggested.iloc[-1]
    return [
        [name, "int8, on the device", *measured(scratch / "int8")],
        [name, "six layers in float, predicted", last["output_error"], 1 - last["cosine"]],
        [name, "six layers in float, on the device", *measured(scratch / "kept")],
    ]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        rows = [row for text in (False, True) for row in trial(Path(folder) / str(text), text)]
    print(tabulate(rows, ["input", "model", "relative L2", "1 - cosine"], tablefmt="github", floatfmt=".2e"))

"""MediaPipe's .tflite files on LiteRT's CPU and GPU, as they are and with one layer's weights scaled.

Give the folder with the files, and optionally the targets to try. The witness is the distance of the target's plain
outputs from those of the whole file on the reference kernels.
"""

import random
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from cases import ROOT
from matplotlib import cbook
from PIL import Image

import inspector
from inspector import targets

sys.path.insert(0, str(ROOT / "tests" / "support"))

from tflite_models import on_interpreter, op_of, unpacked, with_scaled_weights

TARGETS = {
    "cpu": {},
    "gpu32": {"accelerator": "gpu", "dtype": torch.float32},
    "gpu16": {"accelerator": "gpu", "dtype": torch.float16},
}
FACTOR = 1.05


def portrait(model):
    graph = model.subgraphs[0]
    _, height, width, _ = graph.tensors[graph.inputs[0]].shape
    image = Image.open(cbook.get_sample_data("grace_hopper.jpg")).resize((width, height))
    return np.asarray(image, np.float32)[None] / 255


def distance(ours, theirs):
    return max(
        float(np.linalg.norm(one - other) / np.linalg.norm(other)) for one, other in zip(ours, theirs, strict=True)
    )


def trial(path, target):
    content = path.read_bytes()
    model, start = unpacked(content), time.perf_counter()
    graph, x = model.subgraphs[0], portrait(model)
    ops = [op_of(model, operator) for operator in graph.operators]
    try:
        sound = inspector.locate(path, x, on=target)
    except inspector.InspectorError as error:
        return {"verdict": "refused", "text": str(error)}
    row = {"verdict": sound.verdict, "seconds": time.perf_counter() - start, "text": repr(sound)}
    if "CUSTOM" in ops:
        return row
    layers = [f"{op}@{at}" for at, op in enumerate(ops) if "CONV_2D" in op]
    planted = random.Random(path.name).choice([name for name in layers if name not in set(sound.findings["node"])])
    position = int(planted.rpartition("@")[2])
    result = graph.tensors[graph.operators[position].outputs[0]].name.decode()
    faulty = inspector.locate(path, x, on=lambda content: target(with_scaled_weights(content, result, FACTOR)))
    return row | {
        "off by": distance(target(content)(x), on_interpreter(content)(x)),
        "named": len(sound.findings),
        "fault named alone": set(faulty.findings["node"]) - set(sound.findings["node"]) == {planted},
        "fault text": repr(faulty),
    }


def main(folder, *names):
    rows = []
    for name in names or TARGETS:
        target = targets.litert(**TARGETS[name])
        for path in sorted(Path(folder).rglob("*.tflite")):
            row = {"target": name, "file": path.stem} | trial(path, target)
            text, fault_text = row.pop("text"), row.pop("fault text", None)
            rows.append(row)
            print(row, text[:1000] if row["verdict"] != "healthy" else "", flush=True)
            if row.get("fault named alone") is False:
                print(fault_text[:1500])
    print(pd.DataFrame(rows).to_markdown(index=False, floatfmt=".2g"))


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Quantizes pretrained models, pastes the first advice of suggest_quantization() as it is, and exports them again.

The errors on the device are against eager torch, without inspector's metrics: `advice.py [resnet50] [minilm]`.
"""

import sys
import tempfile
import time
from pathlib import Path

import torch
from cases import ROOT
from locate import model_and_inputs
from matplotlib import cbook, image
from tabulate import tabulate

import inspector

sys.path.insert(0, str(ROOT / "tests" / "support" / "capturing"))

import quantized


def crops(count: int) -> list[tuple[torch.Tensor]]:
    """Of the photograph that ships with matplotlib, normalised as for ImageNet."""
    photo = torch.tensor(image.imread(cbook.get_sample_data("grace_hopper.jpg"))).permute(2, 0, 1)[None] / 255
    photo = (photo - torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)) / torch.tensor([0.229, 0.224, 0.225]).view(
        3, 1, 1
    )
    corners = torch.randint(110, (count, 2), generator=torch.Generator().manual_seed(0)).tolist()
    return [
        (torch.nn.functional.interpolate(photo[..., y : y + 400, x : x + 400], 224, mode="area"),) for y, x in corners
    ]


def device_error(folder: Path) -> float:
    dump, errors = inspector.load(folder), []
    for run, expected in enumerate(torch.load(folder / "float_outputs.pt")):
        errors.append(float((dump.outputs(run)[0].double() - expected).norm() / expected.norm()))
    return sum(errors) / len(errors)


def trial(name: str, scratch: Path) -> list[object]:
    model, inputs = model_and_inputs(name, seed=0)
    is_cnn, pictures = name == "resnet50", crops(6)
    calibration, runs = (pictures[:4], pictures[4:]) if is_cnn else ([inputs], [inputs])
    options = {"dynamic": not is_cnn, "per_channel": not is_cnn}
    quantized.run(
        model.eval(),
        quantized.quantize(model, calibration, **options),
        runs,
        scratch / "before",
        buffer_bytes=200 << 20,
    )
    start = time.perf_counter()
    changes = inspector.load(scratch / "before").suggest_quantization()
    print(f"{name}, in {time.perf_counter() - start:.0f} s:")
    print(changes.drop(columns=["layers", "code"]), changes["code"][0], sep="\n", flush=True)
    first = changes.iloc[0]
    changed = quantized.quantize(model, calibration, **options, advice=first["code"])
    quantized.run(model, changed, runs, scratch / "after", buffer_bytes=200 << 20)
    before, after = (device_error(scratch / side) for side in ("before", "after"))
    print(inspector.diff(scratch / "before", scratch / "after"), flush=True)
    return [name, first["change"], first["added_bytes"], before, first["output_error"], after]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        rows = [trial(name, Path(folder) / name) for name in sys.argv[1:] or ("resnet50", "minilm")]
    print(
        tabulate(
            rows,
            ["model", "first advice", "added bytes", "before", "predicted", "on the device"],
            "github",
            floatfmt=".4f",
        )
    )

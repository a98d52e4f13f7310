"""Fuzzes one reader with atheris: `python fuzz.py READER SECONDS`. Findings go to build/fuzz.

The readers are dump, record, program and log in targets.py, and onnx, tflite, pt2, capture and profile in
model_files.py.
"""

import sys
from importlib import import_module
from pathlib import Path

import atheris
import torch

if __name__ == "__main__":
    name, seconds = sys.argv[1:]
    sys.path.insert(0, str(Path(__file__).parents[1]))
    folder = Path(__file__).parents[3] / "build" / "fuzz" / name
    folder.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    with atheris.instrument_imports(include=["inspector"]):
        module = import_module("targets" if name in ("dump", "record", "program", "log") else "model_files")
        seeds, read = module.seeds(name), getattr(module, name)
        for index, seed in enumerate(seeds):
            (folder / f"seed{index}").write_bytes(seed)
            read(seed)  # the package imports its stages on first use
    limits = [f"-max_total_time={seconds}", "-timeout=20", "-rss_limit_mb=4096", f"-artifact_prefix={folder}-"]
    atheris.Setup([sys.argv[0], str(folder), *limits], read)
    atheris.Fuzz()

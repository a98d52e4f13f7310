"""Fuzzes one reader with atheris: `python fuzz.py dump|record|program|log SECONDS`. Findings go to build/fuzz."""

import sys
from pathlib import Path

import atheris
import targets
import torch

if __name__ == "__main__":
    name, seconds = sys.argv[1:]
    folder = Path(__file__).parents[3] / "build" / "fuzz" / name
    folder.mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(targets.seeds(name)):
        (folder / f"seed{index}").write_bytes(seed)
    torch.set_num_threads(1)
    with atheris.instrument_imports(include=["inspector"]):
        targets.dump(targets.seeds("dump")[0])  # the package imports its stages on first use
    limits = [f"-max_total_time={seconds}", "-timeout=20", "-rss_limit_mb=4096", f"-artifact_prefix={folder}-"]
    atheris.Setup([sys.argv[0], str(folder), *limits], getattr(targets, name))
    atheris.Fuzz()

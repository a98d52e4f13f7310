"""`tokens.py witness` holds tokens() on SmolLM2 with 4-bit weights against a plain script, and `tokens.py cost` times
it on 25 and on 256 decode steps of a small model.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from cases import FOLDER, ROOT
from tabulate import tabulate

import inspector

sys.path.insert(0, str(ROOT / "tests" / "support" / "capturing"))

STEPS = 20


def plain_script(folder: Path, model) -> list[tuple[float, int, int]]:
    """Runs the program again, and Transformers' float model on the whole text so far, with no cache."""
    from executorch.runtime import Runtime

    forward, text, rows = Runtime.get().load_program(folder / "model.pte").load_method("forward"), [], []
    for tokens, position in torch.load(folder / "inputs.pt"):
        text += tokens[0].tolist()
        device = forward.execute((tokens, position))[0].flatten().double().log_softmax(0)
        with torch.no_grad():
            exact = model(torch.tensor([text])).logits[0, -1].double().log_softmax(0)
        rows.append((float((exact.exp() * (exact - device)).sum()), int(device.argmax()), int(exact.argmax())))
    return rows


def witness() -> None:
    import smollm2
    import transformers

    if not ((folder := FOLDER / "smollm2") / "model.pte").exists():
        folder.mkdir(parents=True, exist_ok=True)
        smollm2.export(folder)
    print(smollm2.generate(folder, STEPS))
    model = transformers.AutoModelForCausalLM.from_pretrained(smollm2.MODEL, dtype=torch.float32)
    start = time.perf_counter()
    ours = inspector.load(folder).tokens(float_model=smollm2.weights(model))
    print(f"tokens() took {time.perf_counter() - start:.0f} s")
    table = ours[["run", "kl", "device_token", "reference_token", "worst_layer"]].copy()
    table[["its kl", "its device token", "its reference token"]] = plain_script(folder, model)
    print(tabulate(table, "keys", "github", showindex=False))
    print(f"largest relative difference in KL: {(table['kl'] / table['its kl'] - 1).abs().max():.1e}")


def cost() -> None:
    import language

    for steps in (25, 256):
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            language.flows.BUFFER_BYTES = 256 << 20
            language.one_method(Path(folder), steps, context=272)
            for reference in ("replay", "float"):
                seconds = []
                for _ in range(3):
                    start = time.process_time()
                    inspector.load(folder).tokens(reference=reference)
                    seconds.append(time.process_time() - start)
                print(f"{steps} steps against {reference}: {statistics.median(seconds):.2f} s", flush=True)


if __name__ == "__main__":
    for work in sys.argv[1:] or ("witness", "cost"):
        {"witness": witness, "cost": cost}[work]()

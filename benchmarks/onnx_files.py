"""MiniLM as an ONNX file in five forms, sound and with a fault; and the time to pin that, beside Polygraphy's."""

import compileall
import logging
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import onnx
from onnx import numpy_helper

import inspector

REPOSITORY, BIAS = "Xenova/all-MiniLM-L6-v2", "encoder.layer.2.intermediate.dense.bias"
SENTENCES = ["A fault in one layer of a deep model makes every layer after it wrong.", "Hello there, my friend"]


def plant(model):
    tensor = next(one for one in model.graph.initializer if one.name == BIAS)
    bias = numpy_helper.to_array(tensor).copy()
    bias[5] += 1
    tensor.CopyFrom(numpy_helper.from_array(bias, BIAS))
    return model


def faulty(model):
    return inspector.targets.onnxruntime()(plant(model))


def forms(folder):
    from huggingface_hub import hf_hub_download
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
    from onnxruntime.transformers import float16, optimizer

    paths = {name: folder / f"{name}.onnx" for name in ("float16", "4-bit", "fused")}
    floating, int8 = (hf_hub_download(REPOSITORY, f"onnx/{name}.onnx") for name in ("model", "model_quantized"))
    onnx.save(float16.convert_float_to_float16(onnx.load(floating), keep_io_types=True), paths["float16"])
    quantizer = MatMulNBitsQuantizer(onnx.load(floating), block_size=32, is_symmetric=True)
    quantizer.process()
    onnx.save(quantizer.model.model, paths["4-bit"])
    optimizer.optimize_model(floating, "bert", num_heads=12, hidden_size=384).save_model_to_file(str(paths["fused"]))
    return {"float32": floating, "dynamic int8": int8, **paths}


def save_inputs(path, sentences):
    from huggingface_hub import hf_hub_download
    from polygraphy.json import save_json
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "tokenizer.json"))
    tokenizer.enable_padding()
    encoded = tokenizer.encode_batch(sentences)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    save_json([{name: np.array([getattr(one, field) for one in encoded]) for name, field in fields.items()}], str(path))


def seconds(*command):
    """On the clock and of the processors, with what the command printed."""
    start, before = time.perf_counter(), os.times()
    done = subprocess.run([sys.executable, *map(str, command)], capture_output=True, text=True)
    after = os.times()
    busy = after.children_user + after.children_system - before.children_user - before.children_system
    return time.perf_counter() - start, busy, done.stdout


def race(model, inputs, folder):
    """Polygraphy needs one run of the sound file for its reference, and a second of the faulty one to compare."""
    onnx.save(plant(onnx.load(model)), broken := folder / "broken.onnx")
    polygraphy, reference = Path(sys.executable).with_name("polygraphy"), folder / "reference.json"
    options = "--onnxrt", "--onnx-outputs", "mark", "all", "--load-inputs", inputs
    commands = {
        "locate": (__file__, model, inputs),
        "Polygraphy, the reference": (polygraphy, "run", model, *options, "--save-outputs", reference),
        "Polygraphy, the comparison": (polygraphy, "run", broken, *options, "--load-outputs", reference),
        "only importing what locate needs": ("-c", "import onnx, onnxruntime, pandas, torch"),
    }
    rounds = [{name: seconds(*command) for name, command in commands.items()} for _ in range(3)]
    for name in commands:
        failures = sum("FAILED | Output" in line or "   node " in line for line in rounds[0][name][2].splitlines())
        wall, busy = (median(one[name][clock] for one in rounds) for clock in (0, 1))
        print(f"{name}: {wall:.1f} s, {busy:.1f} CPU s, {failures} named")


def main():
    logging.disable(logging.WARNING)
    compileall.compile_dir(Path(inspector.__file__).parent, quiet=1)  # as pip does, and has done for Polygraphy
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        save_inputs(inputs := folder / "inputs.json", SENTENCES)
        paths = forms(folder)
        for name, path in paths.items():
            sound, spoilt = (inspector.locate(path, inputs, on=on) for on in (inspector.targets.onnxruntime(), faulty))
            nodes, judged = len(sound.dump.nodes()), sound.dump.errors().dropna(subset="faulty")["node"].nunique()
            print(
                f"{name}: {sound.verdict}, {judged} of {nodes} nodes tapped, {len(sound.unchecked)} unchecked;", end=" "
            )
            print("the fault is at", spoilt.findings["node"].tolist(), flush=True)
        paragraph = " ".join(SENTENCES * 6)
        batches = {"two sentences": SENTENCES, "a paragraph": [paragraph], "four paragraphs": [paragraph] * 4}
        for name, sentences in batches.items():
            print(name)
            save_inputs(inputs, sentences)
            race(paths["float32"], inputs, folder)


if __name__ == "__main__":
    print(inspector.locate(*sys.argv[1:], on=faulty)) if sys.argv[1:] else main()

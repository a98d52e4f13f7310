"""`repair` on pretrained models: `repair.py [t5] [minilm] [whisper] [nncf]`.

Each result is checked by a plain run of `build()` on inputs that the search has not seen, without inspector's metrics.
Whisper's speech is made by espeak-ng.
"""

import logging
import sys
import tempfile
import time
import warnings
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from speech import spoken
from transformers import AutoModel, AutoModelForSeq2SeqLM, AutoTokenizer

import inspector

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = """\
The ferry leaves the harbour at seven, unless the fog is too thick.
She tuned the violin twice before the concert began.
A compiler turns source code into instructions that a processor can run.
My neighbour grows tomatoes on the roof of his garage.
Interest rates rose again, and fewer people bought houses.
The goalkeeper saved two penalties in the second half.
Boil the lentils for twenty minutes, and then add the salt.
Nobody had told the children that the museum was closed on Mondays.
Glaciers in the Alps have lost half of their ice in a century.
Could you send me the invoice before the end of the week?
The doctor said that the wrist was sprained and not broken.
He painted the fence green, though his wife had asked for white.
Bees find their way home by the position of the sun.
The last train to the airport was cancelled without notice.
A good dictionary explains how a word is used.
The election was decided by fewer than a thousand votes.
We slept in a tent by the river, and woke up to rain.
This battery lasts for two days if the screen is dimmed.
The novel opens with a letter from a soldier to his sister.
Turn left at the bakery, and the library is on your right.
Whales sing to each other across hundreds of miles.
The meeting was moved to Thursday because the manager is ill.
An old clock in the hall strikes thirteen at midnight.
Students must hand in their essays by noon on Friday.
The bridge was built of stone in the twelfth century.
I forgot my password, and the link to reset it has expired.
Fresh snow covered the road before the plough arrived.
The chef tasted the soup and asked for more pepper.
Two moons circle Mars, and both are very small.
Her first film won a prize at a festival in Venice.
The shop sells second-hand bicycles and repairs new ones.
Please keep your seat belt fastened until the plane has stopped.""".splitlines()


def relative(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


def cosine(outputs, reference, inputs):
    """Of the sentence's embedding, which is the mean over its real tokens."""
    mask = torch.as_tensor(inputs["attention_mask"])[..., None]
    ours, theirs = ((torch.as_tensor(side[0]) * mask).sum(1) for side in (outputs, reference))
    return float(torch.cosine_similarity(ours, theirs).mean())


def int8_on_xnnpack(calibration):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnn

    quantizer = xnn.XNNPACKQuantizer().set_global(xnn.get_symmetric_quantization_config(is_per_channel=True))
    quantizer.transform_for_annotation = lambda model: model  # it would turn the masks' indices into floats
    return inspector.targets.executorch(
        partitioner=[XnnpackPartitioner()], quantizer=quantizer, calibration=calibration
    )


def report(model, inputs, unseen, measure, **options):
    start = time.perf_counter()
    repaired = inspector.repair(model, inputs, check_inputs=unseen, **options)
    print(repaired, f"\nThe search took {time.perf_counter() - start:.0f} s.", flush=True)
    run = repaired.build()
    with torch.no_grad():
        figures = [measure(run(**one), model(**one), one) for one in unseen]
    print(f"A plain run gives {fmean(figures):.4g} on average, from {min(figures):.4g} to {max(figures):.4g}.\n")


def t5():
    name = "google/flan-t5-small"
    model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(name).eval(), AutoTokenizer.from_pretrained(name)
    runs = [
        {
            "input_ids": tokenizer(f"Translate to German: {sentence}", return_tensors="pt").input_ids,
            "decoder_input_ids": tokenizer(f"<pad> {sentence}", return_tensors="pt").input_ids,
            "use_cache": False,
        }
        for sentence in SENTENCES[:8]
    ]
    target = inspector.targets.eager(dtype=torch.float16)
    report(model, runs[:4], runs[4:], lambda ours, theirs, _: relative(ours.logits, theirs.logits), on=target)


def encoded(kind):
    tokenizer = AutoTokenizer.from_pretrained(MINILM)
    options = {"padding": "max_length", "max_length": 32, "return_token_type_ids": True, "return_tensors": kind}
    return [dict(tokenizer(sentence, **options)) for sentence in SENTENCES]


def minilm():
    model, runs = AutoModel.from_pretrained(MINILM).eval(), encoded("pt")
    report(model, runs[8:16], runs[16:], cosine, on=int8_on_xnnpack(runs[:8]), metric=cosine, goal=0.99)


def whisper():
    name = "openai/whisper-tiny"
    runs = [spoken(" ".join(SENTENCES[start : start + 5]), name) for start in range(0, 30, 5)]

    def error(outputs, reference, _):
        return relative(outputs.last_hidden_state, reference.last_hidden_state)

    encoder = AutoModel.from_pretrained(name).encoder.eval()
    report(encoder, runs[2:4], runs[4:], error, on=int8_on_xnnpack(runs[:2]), metric=error, goal=0.16)


def nncf(goal=0.99):
    """Both start from NNCF's own quantization of the float file, and see the same sentences."""
    import nncf
    import onnx
    import onnxruntime
    from huggingface_hub import hf_hub_download

    path, runs = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), encoded("np")
    calibration, search, unseen = nncf.Dataset(runs[:8]), runs[8:16], runs[16:]
    floating = onnxruntime.InferenceSession(path)
    expected = {one["input_ids"].tobytes(): floating.run(None, one) for one in runs}

    def score(model, inputs):
        session = onnxruntime.InferenceSession(model.SerializeToString())
        each = [cosine(session.run(None, one), expected[one["input_ids"].tobytes()], one) for one in inputs]
        return fmean(each), each

    def integer_weights(model):
        types = (onnx.TensorProto.INT8, onnx.TensorProto.UINT8)
        return sum(one.data_type in types and len(one.dims) == 2 for one in model.graph.initializer)

    # With SmoothQuant on, the model that its accuracy control returns has a cosine near zero.
    unsmoothed = nncf.AdvancedQuantizationParameters(smooth_quant_alphas=nncf.AdvancedSmoothQuantParameters(matmul=-1))

    def quantized():
        options = {"model_type": nncf.ModelType.TRANSFORMER, "advanced_parameters": unsmoothed}
        return nncf.quantize(onnx.load(path), calibration, **options)

    def theirs():
        options = {"max_drop": 1 - goal, "model_type": nncf.ModelType.TRANSFORMER}
        options["advanced_quantization_parameters"] = unsmoothed
        return nncf.quantize_with_accuracy_control(onnx.load(path), calibration, nncf.Dataset(search), score, **options)

    def ours():
        options = {"on": inspector.targets.onnxruntime(), "metric": cosine, "goal": goal, "float_model": path}
        with tempfile.TemporaryDirectory() as folder:
            inspector.repair(quantized(), search, check_inputs=unseen[:2], **options).save(
                saved := Path(folder) / "repaired.onnx"
            )
            return onnx.load(saved)

    for make in (quantized, ours, theirs):
        start = time.perf_counter()
        model = make()
        seconds, figures = time.perf_counter() - start, np.round([score(model, one)[0] for one in (search, unseen)], 4)
        print(
            f"{make.__name__}: {seconds:.0f} s, cosines {figures} (seen, unseen), {model.ByteSize() / 1e6:.1f} MB,",
            end=" ",
        )
        print(f"{integer_weights(model)} integer matrices", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    for name in sys.argv[1:] or ("t5", "minilm", "whisper", "nncf"):
        globals()[name]()

"""`Prompt` on pretrained models: `prompts.py [agreement [MODEL [TARGET]] | cost | attention]`.

`agreement` holds the table of tokens against a plain call of generate(). `cost` times tokens() beside its capture.
`attention` profiles Whisper's encoder on XNNPACK, follows the advice, and profiles it again. Times are CPU seconds of
this process, except those of the encoder.
"""

import sys
import tempfile
import time

import transformers
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from speech import spoken

import inspector

WHISPER = "openai/whisper-tiny"
MODELS = {"distilgpt2": "distilbert/distilgpt2", "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "whisper": WHISPER}
TARGETS = {
    "eager": inspector.targets.eager,
    "onnxruntime": inspector.targets.onnxruntime,
    "xnnpack": lambda: inspector.targets.executorch(partitioner=[XnnpackPartitioner()]),
}
TEXT = "The old lighthouse keeper climbed the stairs every evening, and from the top he could see"


def loaded(name):
    """The model, its tokenizer and its inputs."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    if name == WHISPER:
        return transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name), tokenizer, spoken(TEXT, name)
    return transformers.AutoModelForCausalLM.from_pretrained(name), tokenizer, tokenizer(TEXT, return_tensors="pt")


def timed_table(model, tokenizer, prompt, target, **options):
    with tempfile.TemporaryDirectory() as folder:
        start = time.process_time()
        dump = inspector.capture(model, prompt, folder, on=target, **options)
        middle = time.process_time()
        table = dump.tokens(tokenizer=tokenizer)
        return table, f"capture {middle - start:.1f} s, tokens() {time.process_time() - middle:.1f} s"


def agreement(only_model=None, only_target=None):
    for short in [only_model] if only_model else MODELS:
        model, tokenizer, inputs = loaded(MODELS[short])
        plain = model.generate(**inputs, max_new_tokens=15, do_sample=False)[0].tolist()
        for target in [only_target] if only_target else TARGETS:
            table, times = timed_table(model, tokenizer, inspector.Prompt(inputs, steps=14), TARGETS[target]())
            same = {side: table[f"{side}_token"].eq(plain[-len(table) :]).sum() for side in ("reference", "device")}
            print(f"{short} on {target}: of {len(table)} tokens, as generate(): {same}; {times}", flush=True)
            print(*table.summary, sep="\n")


def cost():
    model, tokenizer, inputs = loaded(MODELS["distilgpt2"])
    for taps, counts in ((None, (14, 140)), (True, (14, 56))):
        for steps in counts:
            _, times = timed_table(model, tokenizer, inspector.Prompt(inputs, steps), TARGETS["eager"](), taps=taps)
            print(f"{steps} steps, taps={taps}: {times}", flush=True)


def attention():
    for options in ({}, {"attn_implementation": "eager"}):
        encoder = transformers.AutoModel.from_pretrained(WHISPER, **options).encoder
        with tempfile.TemporaryDirectory() as folder:
            dump = inspector.capture(encoder, spoken(TEXT, WHISPER), folder, on=TARGETS["xnnpack"](), repeats=5)
            print(f"{options}: median {dump.runs()['duration'].median():.0f} ms, {dump.diagnose().verdict}")
            print(
                dump.profile(by="fallback")[["op", "share", "calls", "copies", "reason", "remedy"]].head(3).T.to_csv()
            )


if __name__ == "__main__":
    for work in [sys.argv[1]] if sys.argv[1:] else ("agreement", "cost", "attention"):
        {"agreement": agreement, "cost": cost, "attention": attention}[work](*sys.argv[2:])

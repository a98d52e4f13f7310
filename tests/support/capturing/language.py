"""Small language models that generate text, and programs with notable memory plans: `python language.py FOLDER CASE...`

Each language model decodes greedily after a prompt, and its folder also has the float model's logits for the same
tokens, from eager torch, as float_outputs.pt. `transformers_cache` needs transformers.
"""

import copy
import sys
from pathlib import Path

import flows
import quantized
import torch
from capture import shorten_source_paths
from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.passes import MemoryPlanningPass
from executorch.exir.passes.external_constants_pass import delegate_external_constants_pass_unlifted
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from executorch.runtime import Runtime
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

PROMPT, WORDS, WIDTH, CONTEXT = [1, 5, 7, 2], 48, 16, 16


class Block(nn.Module):
    def __init__(self, context):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.register_buffer("keys", torch.zeros(1, context, WIDTH))
        self.register_buffer("values", torch.zeros(1, context, WIDTH))

    def forward(self, x, positions):
        q, k, v = self.qkv(x).chunk(3, -1)
        self.keys[:, positions], self.values[:, positions] = k, v
        is_seen = torch.arange(self.keys.shape[1]) <= positions[:, None]
        scores = (q @ self.keys.transpose(1, 2) / 4).masked_fill(~is_seen, -torch.inf)
        return x + self.out(scores.softmax(-1) @ self.values)


class Decoder(nn.Module):
    def __init__(self, context=CONTEXT):
        super().__init__()
        self.embed, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(context, WIDTH)
        self.blocks, self.head = nn.ModuleList([Block(context), Block(context)]), nn.Linear(WIDTH, WORDS)

    def forward(self, positions, tokens):
        x = self.embed(tokens) + self.places(positions)
        for block in self.blocks:
            x = block(x, positions)
        return self.head(F.layer_norm(x, [WIDTH]))


def decoder_inputs(tokens, start):
    return torch.arange(start, start + len(tokens)), torch.tensor([tokens])


def saved(programs, folder, partitioner=(), **config):
    folder.mkdir(parents=True, exist_ok=True)
    options = {"partitioner": list(partitioner), "compile_config": flows.UNCHECKED, "generate_etrecord": True}
    program = to_edge_transform_and_lower(programs, **options).to_executorch(ExecutorchBackendConfig(**config))
    program.get_etrecord().save(folder / "model.etrecord")
    shorten_source_paths(folder / "model.etrecord")
    (folder / "model.pte").write_bytes(program.buffer)
    program.write_tensor_data_to_file(str(folder))
    return program.buffer


def generate(program, float_model, inputs_for, folder, steps=7, methods=("forward", "forward")):
    """Writes the dump, and in `timings` another with no tensors."""
    loaded = Runtime.get().load_program(program, enable_etdump=True, debug_buffer_size=0)
    callables, tokens, start, calls = {name: loaded.load_method(name) for name in set(methods)}, list(PROMPT), 0, []
    for step in range(1 + steps):
        calls.append((methods[step > 0], inputs_for(tokens[start:], start)))
        (logits,) = callables[calls[-1][0]].execute(calls[-1][1])
        start = len(tokens)
        tokens.append(int(logits[0, -1].argmax()))
    loaded.write_etdump_result_to_file(str(folder / "timings.dump"), None)
    flows.run(program, calls, folder, None)
    (folder / "timings").mkdir(exist_ok=True)
    (folder / "timings.dump").rename(folder / "timings" / "model.etdp")
    torch.save([float_model(*arguments) for _, arguments in calls], folder / "float_outputs.pt")


def four_bits(model, example, shapes):
    config = quantized.xq.get_symmetric_quantization_config(True, is_dynamic=True, weight_qmin=-8, weight_qmax=7)
    exported = torch.export.export(copy.deepcopy(model), example, dynamic_shapes=shapes).module()
    observed = quantized.prepare_pt2e(exported, quantized.LayerQuantizer().set_global(config))
    observed(*example)
    converted = quantized.convert_pt2e(observed)
    for name, buffer in converted.named_buffers():
        if name.endswith(("keys", "values")):
            buffer.zero_()
    return converted


def one_method(folder, steps=7, context=CONTEXT):
    """With 4-bit weights on XNNPACK. The positions come before the tokens."""
    model, example, length = Decoder(context).eval(), decoder_inputs(PROMPT, 0), Dim("length", max=8)
    shapes = {0: length}, {1: length}
    program = torch.export.export(four_bits(model, example, shapes), example, dynamic_shapes=shapes)
    passes = [InitializedMutableBufferPass(["keys", "values"])]
    generate(saved(program, folder, flows.xnnpack(), passes=passes), model, decoder_inputs, folder, steps)


def two_methods(folder):
    """`prefill` and `decode` have fixed sizes, and share their caches."""
    model = Decoder().eval()
    examples = {"prefill": decoder_inputs(PROMPT, 0), "decode": decoder_inputs([3], 4)}
    programs = {name: torch.export.export(copy.deepcopy(model), example) for name, example in examples.items()}
    planning = MemoryPlanningPass(share_mutable_buffers=True)
    program = saved(programs, folder, memory_planning_pass=planning, emit_mutable_buffer_names=True)
    generate(program, model, decoder_inputs, folder, steps=3, methods=tuple(examples))


def transformers_cache(folder):
    import transformers
    from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

    sizes = {"hidden_size": WIDTH, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=WORDS, initializer_range=0.3, **sizes))
    llama.generation_config = transformers.GenerationConfig(
        use_cache=True, cache_implementation="static", cache_config={"batch_size": 1, "max_cache_len": CONTEXT}
    )
    model, length = TorchExportableModuleWithStaticCache(llama.eval()), Dim("length", max=8)

    def inputs_for(tokens, start):
        return decoder_inputs(tokens, start)[::-1]

    def float_model(input_ids, cache_position):
        return model(input_ids=input_ids, cache_position=cache_position)

    example = dict(zip(("input_ids", "cache_position"), inputs_for(PROMPT, 0), strict=True))
    shapes = {"input_ids": {1: length}, "cache_position": {0: length}}
    program = torch.export.export(model, (), example, dynamic_shapes=shapes, strict=True)
    generate(saved(program, folder, flows.xnnpack()), float_model, inputs_for, folder, steps=3)


def convolutions():
    return nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 4, 3, padding=1), nn.Tanh()).eval()


def wide_bound(folder):
    """Planned for images of 1024 x 1024, and run on one of 16 x 16."""
    image, sizes = torch.randn(1, 3, 16, 16), {2: Dim("height", max=1024), 3: Dim("width", max=1024)}
    program = torch.export.export(convolutions(), (image,), dynamic_shapes=(sizes,))
    flows.run(saved(program, folder), [("forward", (image,))], folder, None)


def external_weights(folder):
    """The weights of its delegates are in one .ptd file, and those of its CPU kernels in another. It is not run."""
    model, x = nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.Linear(32, 8)).eval(), torch.randn(2, 16)
    module = torch.export.export(model, (x,)).module()
    delegate_external_constants_pass_unlifted(module, lambda node: "delegated")
    saved(torch.export.export(module, (x,), strict=True), folder, flows.xnnpack(), external_constants=True)
    (folder / "model.etrecord").unlink()


CASES = {make.__name__: make for make in (one_method, two_methods, transformers_cache, wide_bound, external_weights)}

if __name__ == "__main__":
    for case in sys.argv[2:] or CASES:
        torch.manual_seed(0)
        with torch.no_grad():
            CASES[case](Path(sys.argv[1]) / case)

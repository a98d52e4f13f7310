"""A pretrained language model, exported as for a phone: `python smollm2.py FOLDER`.

SmolLM2-135M-Instruct goes through ExecuTorch's export_llama, with the KV-cache operators and 4-bit weights on XNNPACK.
The dump has six runs: a prefill and five greedy decode steps. Needs transformers, which downloads the weights.
It takes about 20 minutes on one core, and writes 520 MB.
"""

import contextlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

import executorch.kernels.quantized  # noqa: F401  (registers the out variants)
import torch
import transformers
from capture import shorten_source_paths, trim_zeros
from executorch.examples.models.llama import export_llama_lib
from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401  (registers the KV-cache operators)
from executorch.runtime import Runtime

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The capital of France is"
DECODE_STEPS = 5
BUFFER_BYTES = 512 << 20
FLAGS = (
    "--model smollm2 -c weights.pth -p sizes.json -d fp32 --max_seq_length 128 --max_context_length 128"
    " -kv --use_sdpa_with_kv_cache -X --xnnpack-extended-ops -qmode 8da4w --group_size 32 -E 4,32"
    " --generate_etrecord -o . -n model.pte"
)


def sizes(config) -> dict:
    return {
        "dim": config.hidden_size,
        "hidden_dim": config.intermediate_size,
        "n_layers": config.num_hidden_layers,
        "n_heads": config.num_attention_heads,
        "n_kv_heads": config.num_key_value_heads,
        "norm_eps": config.rms_norm_eps,
        "rope_theta": config.rope_parameters["rope_theta"],
        "vocab_size": config.vocab_size,
    }


def interleave_halves(weight: torch.Tensor, head_size: int) -> torch.Tensor:
    """transformers rotates a head's row i with row i + head_size / 2; export_llama rotates neighbouring rows."""
    return weight.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).reshape(weight.shape)


def weights(model) -> dict[str, torch.Tensor]:
    """The model's weights under the names that export_llama expects."""
    named = {"tok_embeddings": model.model.embed_tokens.weight, "norm": model.model.norm.weight}
    named["output"] = model.lm_head.weight
    for index, layer in enumerate(model.model.layers):
        attention, mlp = layer.self_attn, layer.mlp
        parts = {
            "attention_norm": layer.input_layernorm.weight,
            "attention.wq": interleave_halves(attention.q_proj.weight, attention.head_dim),
            "attention.wk": interleave_halves(attention.k_proj.weight, attention.head_dim),
            "attention.wv": attention.v_proj.weight,
            "attention.wo": attention.o_proj.weight,
            "ffn_norm": layer.post_attention_layernorm.weight,
            "feed_forward.w1": mlp.gate_proj.weight,
            "feed_forward.w2": mlp.down_proj.weight,
            "feed_forward.w3": mlp.up_proj.weight,
        }
        named |= {f"layers.{index}.{name}": weight for name, weight in parts.items()}
    return {f"{name}.weight": weight.detach().clone() for name, weight in named.items()}


def export(folder: Path) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    # export_llama writes its record to the working directory.
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        Path("sizes.json").write_text(json.dumps(sizes(model.config)))
        torch.save(weights(model), "weights.pth")
        export_llama_lib.export_llama(export_llama_lib.build_args_parser().parse_args(FLAGS.split()))
        shutil.move("model.pte", folder / "model.pte")
        shutil.move("etrecord.bin", folder / "model.etrecord")
    shorten_source_paths(folder / "model.etrecord")


def generate(folder: Path, steps: int = DECODE_STEPS) -> str:
    """Runs the folder's program, writes its dump, and returns the prompt with its continuation."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    program = Runtime.get().load_program(folder / "model.pte", enable_etdump=True, debug_buffer_size=BUFFER_BYTES)
    forward = program.load_method("forward")
    tokens, position, runs = tokenizer.encode(PROMPT), 0, []
    for _ in range(1 + steps):
        runs.append((torch.tensor([tokens[position:]]), torch.tensor([position])))
        (logits,) = forward.execute(runs[-1])
        position = len(tokens)
        tokens.append(int(logits.argmax()))
    program.write_etdump_result_to_file(str(folder / "model.etdp"), str(folder / "debug.bin"))
    trim_zeros(folder / "debug.bin")
    torch.save(runs, folder / "inputs.pt")
    return tokenizer.decode(tokens)


if __name__ == "__main__":
    folder = Path(sys.argv[1]).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    export(folder)
    print(generate(folder))

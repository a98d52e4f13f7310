"""`Prompt`, on small models of Transformers. Their own generate() is the witness."""

import nbformat
import pytest
import torch
import transformers
from documents import NEEDS_TRANSFORMERS, executed, outputs_of
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer

import inspector
from inspector import InspectorError, InspectorWarning, Prompt, targets

TOKENS = [3, 4, 5, 6]
SHARED = {"vocab_size": 64, "eos_token_id": None, "bos_token_id": 1}


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**SHARED, **sizes, num_hidden_layers=1, initializer_range=0.3)
    return transformers.LlamaForCausalLM(config).eval()


def bart(family="Bart", kind="BartForConditionalGeneration", **settings):
    torch.manual_seed(0)
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    stacks = {f"{stack}_{name}": size for stack in ("encoder", "decoder") for name, size in sizes.items()}
    settings |= {"d_model": 16, "init_std": 0.5, "max_position_embeddings": 32}
    model = getattr(transformers, kind)(getattr(transformers, f"{family}Config")(**SHARED, **stacks, **settings)).eval()
    model.final_logits_bias.normal_()
    return model


class Words:
    def decode(self, tokens):
        return "".join(f" w{token}" for token in tokens)


def generated(model, tokens, count):
    """With one more, in whose place BART ends its text."""
    return model.generate(torch.tensor([tokens]), max_new_tokens=count + 1, do_sample=False)[
        0, -count - 1 : -1
    ].tolist()


def with_negated(weight):
    def target(program):
        if weight in program.state_dict:
            program.state_dict[weight].data[:8] *= -1
        return program.module()

    return target


def test_a_decoder_on_eager(tmp_path):
    model = llama()
    before = type(model), set(dict(model.named_buffers())), model.generation_config.to_dict()
    inspector.capture(model, Prompt(TOKENS, steps=3), tmp_path, on=targets.eager())
    table = inspector.load(tmp_path).tokens(tokenizer=Words())
    assert table["device_token"].tolist() == table["reference_token"].tolist() == generated(model, TOKENS, 4)
    assert table[["position", "tokens"]].values.tolist() == [[0, 4], [4, 1], [5, 1], [6, 1]]
    best, second = model(torch.tensor([TOKENS])).logits[0, -1].topk(2).values.tolist()
    assert table["margin"][0] == pytest.approx(best - second, abs=1e-5)
    assert Words().decode(TOKENS + generated(model, TOKENS, 4)) in repr(table)
    assert (type(model), set(dict(model.named_buffers())), model.generation_config.to_dict()) == before


def test_the_rows_of_a_padded_batch_and_the_tokens_that_generate_suppresses(tmp_path):
    model = llama()
    model.generation_config.suppress_tokens = generated(model, TOKENS, 2)
    batch = {"input_ids": [TOKENS, [0, 0, 7, 8]], "attention_mask": [[1, 1, 1, 1], [0, 0, 1, 1]]}
    table = inspector.capture(model, Prompt(batch, steps=1), tmp_path, on=targets.eager()).tokens()
    assert table["device_token"].tolist() == generated(model, TOKENS, 2) + generated(model, [7, 8], 2)
    assert table["top1_agrees"].all()


@pytest.mark.slow
def test_a_bfloat16_checkpoint_on_onnxruntime(tmp_path):
    with pytest.warns(InspectorWarning, match="cannot run bfloat16"):
        dump = inspector.capture(llama().bfloat16(), Prompt(TOKENS, steps=2), tmp_path, on=targets.onnxruntime())
    assert dump.tokens()["device_token"].tolist() == generated(llama().bfloat16(), TOKENS, 3)
    assert "model.layers.0.mlp.up_proj" in set(dump.profile()["module"])


@pytest.mark.slow
def test_an_encoder_decoder_quantized_for_xnnpack(tmp_path):
    quantizer = xnnpack_quantizer.XNNPACKQuantizer()
    quantizer.set_global(xnnpack_quantizer.get_symmetric_quantization_config(is_dynamic=True, is_per_channel=True))
    calibration = [Prompt([9, 8], steps=3), Prompt([9, 8, 7, 6, 5], steps=3)]
    on = targets.executorch(
        partitioner=[XnnpackPartitioner(per_op_mode=True)], quantizer=quantizer, calibration=calibration
    )
    model = bart("Marian", "MarianMTModel", pad_token_id=0, decoder_start_token_id=0)
    dump = inspector.capture(model, Prompt(TOKENS, steps=2), tmp_path, on=on)
    table = dump.tokens()
    assert table["reference_token"].tolist() == generated(model, TOKENS, 3)
    assert table["kl"].between(1e-6, 0.1).all()
    assert set(dump.profile()["method"]) == {"encoder", "decoder"}


def test_a_model_that_counts_its_positions_from_the_cache(tmp_path):
    sizes = {"hidden_size": 16, "word_embed_proj_dim": 16, "ffn_dim": 16, "num_attention_heads": 2}
    model = transformers.OPTForCausalLM(transformers.OPTConfig(**SHARED, **sizes, num_hidden_layers=1)).eval()
    table = inspector.capture(model, (Prompt(TOKENS, steps=2),), tmp_path, on=lambda program: program.module()).tokens()
    assert table["top1_agrees"].tolist() == [True] * 3


def test_a_text_is_not_blamed_for_the_nan_that_an_earlier_one_left(tmp_path):
    model, on = llama(), targets.eager(dtype=torch.float16)
    model.model.embed_tokens.weight.data[TOKENS[-1], 0] = 1e5
    table = inspector.capture(model, [Prompt(TOKENS, steps=0), Prompt([9], steps=1)], tmp_path, on=on).tokens()
    assert table["difference"].notna().tolist() == [True, False, False]
    assert "an earlier text" in table["status"][2]


def test_a_model_that_cannot_be_exported(tmp_path):
    model = llama()
    model.lm_head.register_forward_hook(lambda _, __, logits: logits if logits.sum() > 0 else logits * 2)
    table = inspector.capture(model, Prompt(TOKENS, steps=1), tmp_path, on=targets.eager()).tokens()
    assert table[["position", "device_token"]].values.T.tolist() == [[0, 4], generated(model, TOKENS, 2)]


def test_a_fault_in_the_encoder_shows_in_the_tokens_and_is_named(tmp_path):
    on = with_negated("model.encoder.layers.0.fc1.weight")
    diagnosis = inspector.locate(bart(), Prompt(TOKENS, steps=2), on=on, folder=tmp_path)
    assert diagnosis.findings[["run", "module"]].values.tolist() == [[0, "model.encoder.layers.0.fc1"]]
    saved = inspector.load(diagnosis.notes[-1].rpartition(" is in ")[2].removesuffix("."))
    assert saved.runs()["method"].tolist() == ["encoder", "decoder", "decoder", "decoder"]
    assert saved.tokens()["reference_token"].tolist() == generated(bart(), TOKENS, 3)
    assert saved.tokens()["kl"].min() > 1e-3


def rotating_by_half_from_position_6(module):
    position = next(node for node in module.graph.nodes if node.name == "cache_position")
    cosine = next(node for node in module.graph.nodes if "cos" in str(node.target))
    with module.graph.inserting_before(cosine):
        cosine.update_arg(0, module.graph.call_function(late_angles, (cosine.args[0], position)))


def late_angles(angles, position):
    return angles if position[0] < 6 else angles / 2


def with_a_cache_of_6(module):
    write = next(node for node in module.graph.nodes if "index_copy" in str(node.target))
    with module.graph.inserting_before(write):
        write.update_arg(2, module.graph.call_function(torch.clamp, (write.args[2], 0, 5)))


@pytest.mark.parametrize(
    ("spoil", "layer"),
    [
        (rotating_by_half_from_position_6, "model.rotary_emb"),
        pytest.param(with_a_cache_of_6, "model.layers.0.self_attn", marks=pytest.mark.slow),
    ],
)
def test_a_late_fault_is_pinned_to_its_layer_and_step(spoil, layer):
    def target(program):
        with torch.no_grad():
            module = program.run_decompositions({}).module()
        spoil(module)
        module.recompile()
        return module

    diagnosis = inspector.locate(llama(), Prompt(TOKENS, steps=4), on=target)
    assert diagnosis.findings[["run", "module"]].values.tolist() == [[3, layer], [4, layer]]
    assert "is decode step 3, at position 6" in str(diagnosis)


def test_a_repair_restores_the_tokens(tmp_path):
    model, on = llama(), targets.eager(dtype=torch.float16)
    model.model.layers[0].mlp.up_proj.weight.data *= 3e4
    model.model.layers[0].mlp.down_proj.weight.data /= 3e4
    repaired = inspector.repair(model, Prompt(TOKENS, steps=2), on=on, check_inputs=Prompt([9, 8], steps=1))
    assert repaired.verdict == "repaired"
    assert repaired.tokens()["device_token"].tolist() == generated(model, TOKENS, 3) + generated(model, [9, 8], 2)

    expected = generated(model, TOKENS, 3)
    exec(repaired.code, {"model": model})  # it is pasted on the user's own model
    assert generated(model, TOKENS, 3) == expected


@pytest.mark.slow
def test_the_notebook_starts_with_a_fault_and_ends_without():
    notebook = executed(nbformat.read(NEEDS_TRANSFORMERS, as_version=4))
    first, repair, last = (output.data["text/plain"] for output in outputs_of(notebook) if "data" in output)
    assert "That is a fault" in " ".join(first.split())
    assert repair.startswith("REPAIRED")
    assert last.startswith("The device chooses the same token as generate() in each")


@pytest.mark.parametrize(
    ("model", "inputs", "message"),
    [
        (llama, lambda: Prompt("some text"), r"give tokenizer\(text\)"),
        (llama, lambda: Prompt(TOKENS, steps=-1), "from 0 up"),
        (llama, lambda: Prompt([]), "empty"),
        (llama, lambda: Prompt([0.5, 1.5]), "takes token ids"),
        (llama, lambda: Prompt([999]), "its own tokenizer"),
        (llama, lambda: Prompt({"input_ids": TOKENS, "pixel_values": 1}), "also has pixel_values"),
        (llama, lambda: [Prompt(TOKENS), torch.tensor([TOKENS])], "mix prompts"),
        (lambda: llama().model, lambda: Prompt(TOKENS), "AutoModelForCausalLM"),
        (lambda: llama().train(), lambda: Prompt(TOKENS), r"call model.eval\(\)"),
        (lambda: "model.onnx", lambda: Prompt(TOKENS), "model of Transformers"),
    ],
)
def test_mistakes(model, inputs, message):
    with pytest.raises(InspectorError, match=message):
        inspector.locate(model(), inputs(), on=targets.eager())

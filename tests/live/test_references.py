"""Our references for ExecuTorch's own operators, held against its kernels.

A kernel aborts the process on most bad arguments, so those go to the references only.
"""

import math
from typing import Any

import executorch.exir.passes._quant_patterns_and_replacements as patterns
import executorch.extension.llm.custom_ops.custom_ops
import executorch.extension.llm.custom_ops.op_fallback
import executorch.kernels.quantized  # noqa: F401
import pytest
import torch
from executorch.exir import EdgeCompileConfig, to_edge
from executorch.runtime import Runtime

from inspector.io import limits
from inspector.render.repro import sources_of
from inspector.replay import llama, quantized

OPERATORS = llama.OPERATORS | quantized.OPERATORS
DECOMPOSED = torch.ops.quantized_decomposed
FLOATS = [torch.float32, torch.float16, torch.bfloat16]

# In the narrow types the kernel may also round the softmax, before it multiplies by the values.
ATTENTION_ERROR = {torch.float32: 3e-6, torch.float16: 6e-4, torch.bfloat16: 5e-3}
# Queries, start_pos, cache rows. The kernel's blocks are of 512 keys, and grow at 192 and 768 queries.
SPANS = [(1, 0, 8), (1, 5, 16), (7, 0, 7), (5, 3, 16), (40, 500, 560), (200, 0, 256), (1, 1100, 1200), (770, 9, 800)]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def overload(op):
    namespace, name, variant = op.split(".")
    return getattr(getattr(getattr(torch.ops, namespace), name), variant)


def copied(arguments):
    return {name: value.clone() if torch.is_tensor(value) else value for name, value in arguments.items()}


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def assert_near(actual, expected, allowed):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert (actual.double() - expected.double()).norm() / expected.double().norm() <= allowed


def embedded(op):
    """The reference as a generated test has it, away from its module."""
    namespace = {"torch": torch, "math": math, "Any": Any}
    exec("\n".join(sources_of(OPERATORS[op])), namespace)
    return namespace[OPERATORS[op].__name__]


def both(op, arguments, kernel=None):
    """The kernel's result and the reference's. The two must leave their arguments alike."""
    theirs, ours = copied(arguments), copied(arguments)
    results = (kernel or overload(op))(**theirs), embedded(op)(**ours)
    for name in filter(lambda name: torch.is_tensor(arguments[name]), arguments):
        assert_same(ours[name], theirs[name])
    return results


def into(kernel, *shape, dtype):
    """In quantized_decomposed, torch.ops reaches C++ only through out variants."""
    return lambda **arguments: kernel(**arguments, out=torch.zeros(shape, dtype=dtype))


def on_the_runtime(op):
    """Runs a model of this one operator, for kernels that torch.ops does not reach."""

    def kernel(**arguments):
        tensors = {name: value for name, value in arguments.items() if torch.is_tensor(value)}

        class Model(torch.nn.Module):
            def forward(self, *inputs):
                return overload(op)(**arguments | dict(zip(tensors, inputs, strict=True)))

        exported = torch.export.export(Model(), tuple(tensors.values()))
        program = to_edge(exported, compile_config=EdgeCompileConfig(_check_ir_validity=False)).to_executorch()
        loaded = Runtime.get().load_program(program.buffer)
        return loaded.load_method("forward").execute(list(tensors.values()))[0].clone()

    return kernel


def integers(*shape, dtype=torch.int8):
    return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1, shape, dtype=dtype)


def test_every_operator_with_a_kernel_has_a_reference():
    names = {name.partition(".")[0] for name in Runtime.get().operator_registry.operator_names}
    ours = {name for name in names if name.startswith(("llama::", "quantized_decomposed::"))}
    in_torch = {name for name in ours if name.partition("::")[2].startswith(("choose_", "quantize_", "dequantize_"))}
    assert {name.replace("::", ".") + ".default" for name in ours - in_torch} <= set(OPERATORS)


def attention(span, masking, dtype=torch.float32, heads=6, key_heads=2, features=32):
    """Rows that the kernel should not read hold NaN."""
    count, start, capacity = span
    key, value = torch.randn(2, 2, capacity, key_heads, features).to(dtype)
    arguments = {"query": torch.randn(2, count, heads, features).to(dtype), "key": key, "value": value}
    if masking == "mask":
        mask = torch.randn(count, capacity).masked_fill(torch.rand(count, capacity) < 0.3, -math.inf)
        mask[:, -1] = 0
        return arguments | {"start_pos": start, "attn_mask": mask}
    key[:, start + count :] = value[:, start + count :] = math.nan
    return arguments | {"start_pos": start} | ({"is_causal": True} if masking == "causal" else {})


def quantize_attention(arguments, is_seq_at_dim_2):
    arguments = arguments | {"is_seq_at_dim_2": is_seq_at_dim_2}
    for name in ("query", "key", "value"):
        tensor = arguments[name].transpose(1, 2).contiguous() if is_seq_at_dim_2 else arguments[name]
        scales, zero_points = DECOMPOSED.choose_qparams_per_token_asymmetric(tensor, torch.int8)
        arguments[name] = DECOMPOSED.quantize_per_token(tensor, scales, zero_points, -128, 127, torch.int8)
        arguments |= {f"{name[0]}_scales": scales.float(), f"{name[0]}_zero_points": zero_points.to(torch.int8)}
    return arguments


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("masking", ["causal", "mask", "none"])
@pytest.mark.parametrize("span", SPANS, ids=str)
def test_attention(span, masking, dtype):
    assert_near(*both("llama.custom_sdpa.default", attention(span, masking, dtype)), ATTENTION_ERROR[dtype])


@pytest.mark.parametrize("key_heads", [1, 3, 6])
@pytest.mark.parametrize("masking", ["causal", "mask"])
@pytest.mark.parametrize("options", [{"scale": 0.4}, {"scale": None, "drpout_p": 0.5}], ids=str)
def test_attention_options(options, masking, key_heads):
    arguments = attention((5, 3, 16), masking, key_heads=key_heads) | options
    assert_near(*both("llama.custom_sdpa.default", arguments), 3e-6)


def test_a_mask_does_not_hide_nan_and_a_row_masked_whole_is_nan():
    arguments = attention((3, 0, 8), "mask")
    arguments["attn_mask"][1] = arguments["attn_mask"][:, 4] = -math.inf
    arguments["value"][0, 4] = math.nan
    actual, expected = both("llama.custom_sdpa.default", arguments)
    torch.testing.assert_close(actual, expected, equal_nan=True)
    assert expected.isnan().flatten(2).all(2).tolist() == [[True, True, True], [False, True, False]]


@pytest.mark.parametrize("is_seq_at_dim_2", [False, True])
@pytest.mark.parametrize("masking", ["causal", "mask", "none"])
@pytest.mark.parametrize("span", SPANS, ids=str)
def test_quantized_attention(span, masking, is_seq_at_dim_2):
    arguments = quantize_attention(attention(span, masking), is_seq_at_dim_2) | ({"scale": 0.3} if span[1] else {})
    assert_near(*both("llama.custom_quantized_sdpa.default", arguments), 3e-6)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("masking", ["causal", "mask", "none"])
@pytest.mark.parametrize("span", SPANS[:5], ids=str)
def test_attention_that_updates_its_cache(span, masking, dtype):
    arguments = attention(span, masking, dtype)
    key, value = torch.randn(2, 2, span[0], 2, 32).to(dtype)
    arguments |= {"key_cache": arguments["key"], "value_cache": arguments["value"], "key": key, "value": value}
    arguments |= {"seq_len": span[0], "scale": 0.2}
    assert_near(*both("llama.sdpa_with_kv_cache.default", arguments), ATTENTION_ERROR[dtype])


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int8, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("name", "where"),
    [
        ("update_cache", {"start_pos": 0}),
        ("update_cache", {"start_pos": 5}),
        ("update_cache_with_indices", {"start_pos": 99, "indices": torch.tensor([[7, 0, 1], [2, 5, 2]])}),
    ],
)
def test_cache_update(name, where, dtype):
    arguments = {"value": integers(2, 3, 2, 4).to(dtype), "cache": integers(2, 8, 2, 4).to(dtype), **where}
    _, placeholder = both(f"llama.{name}.default", arguments)
    traced = overload(f"llama.{name}.default")(
        **{name: value.to("meta") if torch.is_tensor(value) else value for name, value in arguments.items()}
    )
    assert (placeholder.shape, placeholder.dtype) == (traced.shape, traced.dtype)


@pytest.mark.parametrize(("dtype", "allowed"), [(torch.float32, 1e-6), (torch.float16, 2e-3)])
@pytest.mark.parametrize("width", [1, 2, 8, 128, 2048, 28, 56, 14336])
def test_hadamard_transform(width, dtype, allowed):
    arguments = {"mat": torch.randn(2, 3, width).to(dtype)}
    assert_near(*both("llama.fast_hadamard_transform.default", arguments), allowed)


@pytest.mark.parametrize("name", ["gated_delta_rule", "channelwise_gated_delta_rule"])
@pytest.mark.parametrize("decay_by_feature", [False, True])
@pytest.mark.parametrize(("count", "heads"), [(1, 2), (1, 6), (35, 2), (130, 6)])
def test_gated_delta_rule(count, heads, decay_by_feature, name):
    arguments = {
        "query": torch.randn(2, heads, count, 16),
        "key": torch.nn.functional.normalize(torch.randn(2, 2, count, 16), dim=-1),
        "value": torch.randn(2, 2, count, 12),
        "decay": torch.rand((2, 2, count, 16) if decay_by_feature else (2, 2, count)),
        "beta": torch.rand(2, 2, count),
        "initial_state": torch.randn(2, 2, 16, 12),
    }
    for actual, expected in zip(*both(f"llama.{name}.default", arguments), strict=True):
        assert_near(actual, expected, 1e-5)


def packed_experts(experts, rows, columns, group_size, bits):
    """Random levels, with plausible scales. The wheel has no packer."""
    header = torch.tensor([6712, 1, bits, 0, 0, 8, 16, 2, *[0] * 8], dtype=torch.int32).view(torch.uint8)
    records = (experts, rows // 8 * columns // group_size)
    levels, sums = integers(*records, group_size * bits, dtype=torch.uint8), integers(*records, 32, dtype=torch.uint8)
    scales = (torch.rand(*records, 8) / 2**bits).view(torch.uint8)
    return torch.cat([header.expand(experts, -1), torch.cat([levels, scales, sums], dim=2).flatten(1)], dim=1)


def mixture(bits=4, group_size=32, score_func="sigmoid", biased=False):
    return {
        "x": torch.cat([torch.randn(8, 64), torch.eye(1, 64)]),
        "gate_weight": torch.randn(5, 64).index_fill(1, torch.tensor(0), 1) / 8,  # a tie, for the last token
        "expert_bias": torch.randn(5 if biased else 0) / 4,
        "packed_w13": packed_experts(5, 2 * 96, 64, group_size, bits),
        "packed_w2": packed_experts(5, 64, 96, group_size, bits),
        "num_activated_experts": 2,
        "num_experts": 5,
        "hidden_dim": 96,
        "dim": 64,
        "group_size": group_size,
        "weight_nbit": bits,
        "score_func": score_func,
        "route_scale": 2.5,
    }


@pytest.mark.parametrize(("score_func", "biased"), [("sigmoid", False), ("sigmoid", True), ("softmax", False)])
@pytest.mark.parametrize("group_size", [16, 32])
@pytest.mark.parametrize("bits", [4, 8])
def test_mixture_of_experts(bits, group_size, score_func, biased):
    assert_near(*both("llama.quantized_moe_ffn.default", mixture(bits, group_size, score_func, biased)), 2e-6)


def test_fallback():
    op = "llama.fallback.default"
    assert_same(*both(op, {"input": torch.randn(2, 3)}, on_the_runtime(op)))


def table(bits, groups=(), dtype=torch.float32, stored=torch.uint8, zero_points=False):
    return {
        "weight": integers(20, 48 * bits // 8, dtype=stored),
        "weight_scales": torch.rand(20, *groups).to(dtype),
        "weight_zero_points": torch.randn(20, *groups).to(dtype) if zero_points else None,
        "weight_quant_min": -(2 ** (bits - 1)),
        "weight_quant_max": 2 ** (bits - 1) - 1,
        "indices": torch.tensor([[0, 19, 3], [3, 7, 1]]),
    }


TABLES = [("byte", 8, torch.int8), ("byte", 8, torch.uint8), ("4bit", 4, torch.uint8), ("2bit", 2, torch.uint8)]


@pytest.mark.parametrize(("groups", "zero_points"), [((), False), ((), True), ((3,), False), ((3,), True)], ids=str)
@pytest.mark.parametrize(("name", "bits", "stored"), TABLES)
def test_embedding(name, bits, stored, groups, zero_points):
    op = f"quantized_decomposed.embedding_{name}.default"
    assert_same(*both(op, table(bits, groups, torch.float32, stored, zero_points), on_the_runtime(op)))


def test_an_embedding_has_the_type_of_its_scales():
    op = "quantized_decomposed.embedding_byte.default"
    assert_same(*both(op, table(8, dtype=torch.float16), on_the_runtime(op)))


@pytest.mark.parametrize(
    ("scale_dtype", "dtype"),
    [(torch.float16, torch.float32), (torch.float32, torch.float16), (torch.bfloat16, torch.bfloat16)],
    ids=str,
)
@pytest.mark.parametrize(("name", "bits", "stored"), TABLES)
def test_embedding_to_a_given_type(name, bits, stored, scale_dtype, dtype):
    op = f"quantized_decomposed.embedding_{name}.dtype"
    arguments = table(bits, (3,), scale_dtype, stored, zero_points=scale_dtype == dtype) | {"dtype": dtype}
    assert_same(*both(op, arguments, on_the_runtime(op)))


def test_an_embedding_touches_only_its_rows():
    rows = 1 << 40
    weight, scales = torch.ones(1, 24, dtype=torch.uint8).expand(rows, -1), torch.ones(1).expand(rows)
    assert quantized.embedding_4bit(**table(4) | {"weight": weight, "weight_scales": scales}).shape == (2, 3, 48)


def qparams(prefix, scale, zero_point):
    names = ("scale", "zero_point", "quant_min", "quant_max")
    return {f"{prefix}_{name}": value for name, value in zip(names, (scale, zero_point, 0, 255), strict=True)}


def every_sum(a_scale, b_scale, out_scale):
    a, b = torch.cartesian_prod(torch.arange(256), torch.arange(256)).to(torch.uint8).T.contiguous()
    return {"a": a, **qparams("a", a_scale, 120), "b": b, **qparams("b", b_scale, 7), **qparams("out", out_scale, 99)}


SCALES = [(0.1, 0.1, 0.2), (0.013, 0.027, 0.031), (0.5, 0.25, 1.0)]


@pytest.mark.parametrize("scales", SCALES, ids=str)
def test_add(scales):
    kernel = into(DECOMPOSED.add.out, 256 * 256, dtype=torch.uint8)
    assert_same(*both("quantized_decomposed.add.default", every_sum(*scales), kernel))


@pytest.mark.parametrize("scales", SCALES, ids=str)
def test_add_relu(scales):
    """It has no kernel, so the witness is the pattern that the exporter replaces with it."""
    patterns.get_quant_patterns_and_replacements({})  # registers the pattern as its eager implementation
    assert_same(*both("quantized_decomposed.add_relu.default", every_sum(*scales)))


@pytest.mark.parametrize("b", [3, -0.37])
def test_add_scalar(b):
    """It has no kernel, and its pattern does not fit its schema, so the pattern's steps are taken here."""
    levels = torch.arange(256).to(torch.uint8)
    values = DECOMPOSED.dequantize_per_tensor(levels, 0.03, 120, 0, 255, torch.uint8)
    expected = DECOMPOSED.quantize_per_tensor(values + b, 0.04, 99, 0, 255, torch.uint8)
    arguments = {"qa": levels, "a_dtype": torch.uint8, "b": b, "out_dtype": torch.uint8}
    arguments |= qparams("a", 0.03, 120) | qparams("out", 0.04, 99)
    assert set(arguments) == {argument.name for argument in DECOMPOSED.add.scalar._schema.arguments}
    assert_same(embedded("quantized_decomposed.add.scalar")(**arguments), expected)


def product(weight_shape, scales_shape, dtype=torch.float32):
    return {
        "input": torch.randn(5, 64).to(dtype),
        "weight": integers(*weight_shape),
        "weight_scales": (torch.rand(scales_shape) / 100).to(dtype),
        "weight_zero_points": None,
    }


# The kernels keep their running sums in the result's type.
PRODUCT_ERROR = {torch.float32: 1e-6, torch.float16: 3e-3}


@pytest.mark.parametrize("dtype", PRODUCT_ERROR, ids=str)
def test_mixed_mm(dtype):
    kernel = into(DECOMPOSED.mixed_mm.out, 5, 12, dtype=dtype)
    results = both("quantized_decomposed.mixed_mm.default", product((64, 12), (64,), dtype), kernel)
    assert_near(*results, PRODUCT_ERROR[dtype])


@pytest.mark.parametrize("result_dtype", [None, *PRODUCT_ERROR], ids=str)
@pytest.mark.parametrize("dtype", PRODUCT_ERROR, ids=str)
@pytest.mark.parametrize("groups", [(), (4,), (3,)], ids=str)
def test_mixed_linear(groups, dtype, result_dtype):
    kernel = into(DECOMPOSED.mixed_linear.out, 5, 12, dtype=result_dtype or dtype)
    arguments = product((12, 64), (12, *groups), dtype) | {"dtype": result_dtype}
    results = both("quantized_decomposed.mixed_linear.default", arguments, kernel)
    assert_near(*results, max(PRODUCT_ERROR[dtype], PRODUCT_ERROR[result_dtype or dtype]))


def kernel_qparams(tokens):
    scales, zero_points = (torch.zeros(len(tokens), 1, dtype=dtype) for dtype in (torch.float64, torch.int64))
    DECOMPOSED.choose_qparams_per_token_asymmetric.out(tokens, torch.int8, scale_out=scales, zero_point_out=zero_points)
    return scales, zero_points


def kernel_levels(tokens, scales, zero_points):
    out = torch.zeros_like(tokens, dtype=torch.int8)
    return DECOMPOSED.quantize_per_token.out(tokens, scales, zero_points, -128, 127, torch.int8, out=out)


def test_torchs_per_token_operators_agree_on_ordinary_tokens():
    tokens = torch.randn(500, 64)
    scales, zero_points = kernel_qparams(tokens)
    chosen = DECOMPOSED.choose_qparams_per_token_asymmetric(tokens, torch.int8)
    torch.testing.assert_close(chosen, (scales, zero_points), rtol=2e-7, atol=0)
    levels, parameters = kernel_levels(tokens, scales, zero_points), (scales, zero_points, -128, 127, torch.int8)
    torch.testing.assert_close(DECOMPOSED.quantize_per_token(tokens, *parameters), levels, rtol=0, atol=1)
    parameters += (torch.float32,)
    values = DECOMPOSED.dequantize_per_token.out(levels, *parameters, out=torch.zeros_like(tokens))
    torch.testing.assert_close(DECOMPOSED.dequantize_per_token(levels, *parameters), values, rtol=2e-7, atol=0)


def test_torch_chooses_other_scales_for_small_tokens():
    tokens = torch.tensor([[0, 0], [0, 255e-6]])
    in_torch, _ = DECOMPOSED.choose_qparams_per_token_asymmetric(tokens, torch.int8)
    assert in_torch.flatten().tolist() == pytest.approx([2**-23, 1e-6])
    assert kernel_qparams(tokens)[0].flatten().tolist() == pytest.approx([0.1, 6.1e-5])


def test_torch_rounds_ties_after_adding_the_zero_point():
    arguments = torch.tensor([[0.5, 1.5]]), torch.ones(1, 1, dtype=torch.float64), torch.tensor([[1]])
    assert DECOMPOSED.quantize_per_token(*arguments, -128, 127, torch.int8).tolist() == [[2, 2]]
    assert kernel_levels(*arguments).tolist() == [[1, 3]]


def hollow(*shape, dtype=torch.float32):
    return torch.zeros((), dtype=dtype).expand(shape)


CACHE = {"value": torch.ones(1, 2, 1, 4), "cache": torch.zeros(1, 8, 1, 4), "start_pos": 0}
CAUSAL = attention((2, 0, 8), "causal")
TALL, WIDE = hollow(1 << 20, 1), hollow(1, 1 << 20, dtype=torch.uint8)
REFUSED = [
    (llama.update_cache, CACHE | {"start_pos": -3}, "do not fit a cache of 8"),
    (llama.update_cache, CACHE | {"start_pos": 7}, "do not fit a cache of 8"),
    (llama.update_cache, CACHE | {"value": torch.ones(1, 2, 1, 1)}, "value is"),
    (llama.update_cache_with_indices, CACHE | {"indices": torch.tensor([[0, -1]])}, "index -1"),
    (llama.update_cache_with_indices, CACHE | {"indices": torch.tensor([[0, 8]])}, "index 8"),
    (llama.custom_sdpa, CAUSAL | {"start_pos": -1}, "do not fit"),
    (llama.custom_sdpa, CAUSAL | {"start_pos": 1 << 60}, "do not fit"),
    (llama.custom_sdpa, CAUSAL | {"attn_mask": torch.zeros(2, 8)}, "is_causal"),
    (llama.custom_sdpa, CAUSAL | {"query": torch.zeros(2, 0, 1 << 40, 32)}, "cannot attend"),
    (llama.custom_quantized_sdpa, CAUSAL, "needs scales"),
    (llama.fast_hadamard_transform, {"mat": torch.zeros(12)}, "power of two"),
    (llama.quantized_moe_ffn, mixture() | {"hidden_dim": 1 << 20}, "bytes, found"),
    (llama.quantized_moe_ffn, mixture(bits=8) | {"weight_nbit": 4}, "universal packing"),
    (llama.quantized_moe_ffn, mixture() | {"num_activated_experts": 6}, "6 of 5 experts"),
    (quantized.embedding_4bit, table(4) | {"indices": torch.tensor([-1])}, "index -1"),
    (quantized.embedding_byte, table(8) | {"indices": torch.tensor([20])}, "index 20"),
    (quantized.embedding_2bit, table(2, groups=(5,)), "do not fit"),
    (quantized.embedding_byte, {"weight": WIDE, "weight_scales": torch.ones(1), "indices": TALL.long()}, "limit"),
    (quantized.mixed_mm, {"input": TALL, "weight": WIDE, "weight_scales": torch.ones(1)}, "limit"),
    (quantized.mixed_linear, product((12, 64), (12, 60)), "cannot be split"),
    (quantized.quantized_add, {"a": TALL, "b": WIDE}, "limit"),
]


@pytest.mark.parametrize(("reference", "arguments", "message"), REFUSED)
def test_bad_arguments_are_refused(reference, arguments, message):
    with pytest.raises(ValueError, match=message):
        reference(**arguments)


def test_the_limit_is_the_replays():
    quantized.check_result_size(limits.COMPUTED_BYTES // 4)
    with pytest.raises(ValueError, match="limit"):
        quantized.check_result_size(limits.COMPUTED_BYTES // 4 + 1)

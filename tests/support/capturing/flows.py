"""Captures the export flows that users ship: `python flows.py FOLDER [CASE...]`. Needs executorch==1.5.1.

Each case is captured sound. One that names a layer is captured again as `<case>_faulty`: the record is the sound
model's, and the device runs a twin in which one channel of that layer is negated.
"""

import contextlib
import copy
import json
import os
import sys
import tempfile
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import executorch.kernels.quantized  # noqa: F401  (registers the out variants)
import torch
from capture import quantize, shorten_source_paths
from executorch.backends.transforms.addmm_mm_to_linear import AddmmToLinearTransform
from executorch.backends.transforms.fuse_batch_norm_with_conv import FuseBatchNormWithConvPass
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.devtools import generate_etrecord
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge, to_edge_transform_and_lower
from executorch.exir.capture._capture import patch_forward
from executorch.exir.passes import MemoryPlanningPass
from executorch.exir.passes.constant_prop_pass import constant_prop_pass
from executorch.exir.passes.quantize_io_pass import QuantizeInputs, QuantizeOutputs
from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401  (registers llama::*)
from executorch.runtime import Runtime
from torch import nn
from torch.nn import functional as F

UNCHECKED = EdgeCompileConfig(_check_ir_validity=False)
BUFFER_BYTES = 8 << 20
CASES = {}


@dataclass
class Case:
    model: nn.Module
    example: tuple
    runs: list[tuple] | None = None  # the example by default
    methods: list[str] | None = None  # one a run; "forward" by default
    partitioner: list = field(default_factory=list)
    int8: bool = False
    dynamic_shapes: tuple | None = None
    transform: Callable | None = None  # from one edge program to another, after the record has its graph
    config: dict = field(default_factory=dict)
    record_after: str | None = None  # "to_backend" or "to_executorch", for a record that is saved late
    faulty_layer: str | None = None


def case(make):
    CASES[make.__name__] = make
    return make


class Net(nn.Module):
    """A module whose forward is `body(self, *arguments)`. Tensors among `parts` become buffers."""

    def __init__(self, body, **parts):
        super().__init__()
        body.__code__ = body.__code__.replace(co_name="forward")  # export keeps only frames of that name
        self.body = body
        for name, part in parts.items():
            self.register_buffer(name, part) if type(part) is torch.Tensor else setattr(self, name, part)

    def forward(self, *arguments):
        return self.body(self, *arguments)


def xnnpack(**options):
    return [XnnpackPartitioner(**options)]


def perceptron(bias=True):
    layers = {"first": nn.Linear(16, 16, bias), "norm": nn.LayerNorm(16), "last": nn.Linear(16, 8, bias)}
    return Net(lambda m, x: m.last(m.norm(m.first(x).relu())), **layers)


def residual_cnn():
    def body(m, x):
        y = m.norm(m.first(x)).relu()
        return (m.second(y) + y).mean((2, 3))

    norm = nn.BatchNorm2d(4)
    norm.running_mean.normal_()
    norm.running_var.uniform_(0.5, 2)
    return Net(body, first=nn.Conv2d(2, 4, 3), norm=norm, second=nn.Conv2d(4, 4, 3, padding=1))


def encoder():
    return nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)


def image():
    return (torch.randn(1, 2, 6, 5),)


def channels_last(*shape):
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


# Passes that run after the graph was recorded


@case
def linears_from_mm():
    def transform(edge):
        return edge.transform([AddmmToLinearTransform()])

    return Case(perceptron(bias=False), (torch.randn(1, 3, 16),), transform=transform, faulty_layer="last")


@case
def linears_from_addmm():
    return Case(perceptron(), (torch.randn(3, 16),), transform=lambda edge: edge.transform([AddmmToLinearTransform()]))


@case
def folded_batch_norm():
    def transform(edge):
        return edge.transform([FuseBatchNormWithConvPass(edge.exported_program())], UNCHECKED)

    return Case(residual_cnn(), image(), transform=transform, faulty_layer="first")


def embedding(dtype):
    from torchao.quantization import IntxWeightOnlyConfig, PerGroup, quantize_

    layers = {"words": nn.Embedding(20, 32), "places": nn.Embedding(20, 32), "head": nn.Linear(32, 8)}
    model = Net(lambda m, words, places: m.head(m.words(words) + m.places(places)), **layers)
    config = IntxWeightOnlyConfig(weight_dtype=dtype, granularity=PerGroup(32))
    quantize_(model, config, lambda module, _: isinstance(module, nn.Embedding))
    return model, (torch.tensor([[1, 5, 7]]), torch.tensor([[0, 1, 2]]))


FUSING = {"do_quant_fusion_and_const_prop": True}


@case
def fused_embeddings_4bit():
    return Case(*embedding(torch.int4), partitioner=xnnpack(), config=FUSING)


@case
def fused_embeddings_8bit():
    return Case(*embedding(torch.int8), config=FUSING)


@case
def fused_int8():
    return Case(residual_cnn(), image(), int8=True, config=FUSING, faulty_layer="second")


@case
def constants_folded():
    def body(m, x):
        return m.last(torch.lerp(m.table.exp(), m.table.sin(), 0.25) * x + F.normalize(m.table) + F.normalize(x))

    model = Net(body, table=torch.randn(3, 16), last=nn.Linear(16, 8))
    return Case(model, (torch.randn(3, 16),), config=FUSING, faulty_layer="last")


@case
def constants_folded_attention():
    return Case(encoder(), (torch.randn(1, 4, 8),), config=FUSING)


@case
def constants_folded_xnnpack():
    def transform(edge):
        constant_prop_pass(edge.exported_program())
        return edge

    model = Net(
        lambda m, x: F.linear(x, m.first.weight.exp()) * m.table.sin(), first=nn.Linear(8, 8), table=torch.rand(8)
    )
    return Case(model, (torch.randn(3, 8),), transform=transform, partitioner=xnnpack())


@case
def inserted_copies():
    def body(m, x, y):
        return F.avg_pool2d(x, 2).sum((2, 3)) + y.mean((2, 3)) + (x * y).tanh().mean((2, 3))

    return Case(Net(body), (channels_last(2, 3, 4, 4), channels_last(2, 3, 4, 4)))


def quantized_io(edge):
    return edge.transform([QuantizeInputs(edge, [0]), QuantizeOutputs(edge, [0])])


def levels():
    return [(torch.randint(-128, 127, (3, 16), dtype=torch.int8),)]


@case
def int8_in_and_out():
    example = (torch.randn(3, 16),)
    return Case(perceptron(), example, levels(), int8=True, transform=quantized_io, faulty_layer="first")


@case
def int8_in_and_out_xnnpack():
    return Case(perceptron(), (torch.randn(3, 16),), levels(), int8=True, transform=quantized_io, partitioner=xnnpack())


@case
def written_in_place():
    def body(m, x, position):
        m.cache.index_put_((position,), m.first(x))
        return m.cache.sum(0)

    runs = [(torch.randn(1, 8), torch.tensor([step])) for step in range(3)]
    model = Net(body, first=nn.Linear(8, 8), cache=torch.zeros(4, 8))
    return Case(model, runs[0], runs, config={"run_reinplace_pass": True})


# Partitions


@case
def per_op_mode():
    return Case(encoder(), (torch.randn(1, 4, 8),), partitioner=xnnpack(per_op_mode=True), faulty_layer="linear1")


@case
def per_op_mode_int8():
    return Case(residual_cnn(), image(), int8=True, partitioner=xnnpack(per_op_mode=True), faulty_layer="second")


@case
def arguments_reordered():
    return Case(Net(lambda m, x, y: torch.isclose(x, y)), (torch.randn(4, 5), torch.randn(4, 5)), partitioner=xnnpack())


@case
def one_handle():
    def body(m, x, y):
        return F.poisson_nll_loss(x, y, log_input=False, full=True)

    return Case(Net(body), (torch.rand(4, 5) * 3, torch.rand(4, 5) * 3), partitioner=xnnpack())


# Records that are saved late


@case
def saved_after_to_executorch():
    options = {"partitioner": xnnpack(), "record_after": "to_executorch", "faulty_layer": "linear1"}
    return Case(encoder(), (torch.randn(1, 4, 8),), **options)


@case
def saved_after_to_executorch_dynamic():
    runs = [(torch.randn(1, length, 16),) for length in (3, 5)]
    shapes = (({1: torch.export.Dim("length", max=8)},),)
    return Case(perceptron(), runs[0], runs, dynamic_shapes=shapes, record_after="to_executorch")


@case
def saved_after_to_executorch_int8():
    return Case(residual_cnn(), image(), int8=True, partitioner=xnnpack(), record_after="to_executorch")


@case
def saved_after_to_executorch_cache():
    return Case(CachedAttention(), steps()[0], steps(), partitioner=xnnpack(), record_after="to_executorch")


@case
def saved_after_to_executorch_state():
    return Case(Tally(), (torch.randn(8),), [(torch.randn(8),) for _ in range(3)], record_after="to_executorch")


@case
def saved_after_to_backend():
    return Case(encoder(), (torch.randn(1, 4, 8),), partitioner=xnnpack(), record_after="to_backend")


# State


class CachedAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.wq, self.wk, self.wv, self.wo = (nn.Linear(16, 16, bias=False) for _ in range(4))
        self.register_buffer("k", torch.zeros(1, 12, 2, 8))
        self.register_buffer("v", torch.zeros(1, 12, 2, 8))

    def forward(self, x, position):
        start = position[0].item()
        torch._check(start >= 0)
        torch._check(start <= 8)
        return self.wo(self.attend(*(w(x).view(1, 4, 2, 8) for w in (self.wq, self.wk, self.wv)), start).flatten(2))

    def attend(self, q, k, v, start):
        torch.ops.llama.update_cache(k, self.k, start)
        torch.ops.llama.update_cache(v, self.v, start)
        return torch.ops.llama.custom_sdpa(q, self.k, self.v, start, None, 0.0, True)


class FusedAttention(CachedAttention):
    def attend(self, q, k, v, start):
        return torch.ops.llama.sdpa_with_kv_cache(q, k, v, self.k, self.v, start, 4, None, 0.0, True)


def steps():
    return [(torch.randn(1, 4, 16), torch.tensor([start])) for start in (0, 4, 8)]


@case
def cache_operators():
    return Case(CachedAttention(), steps()[0], steps(), partitioner=xnnpack(), faulty_layer="wk")


@case
def attention_that_writes_its_cache():
    return Case(FusedAttention(), steps()[0], steps())


class Tally(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(8))

    def forward(self, x):
        return self.total.add_(x) * 3

    def restore(self, saved):
        self.total.copy_(saved)
        return saved + 1

    def peek(self, x):
        return (self.total * x).tanh()


@case
def shared_buffer():
    methods = ["forward", "peek", "restore", "forward", "peek"]
    config = {"memory_planning_pass": MemoryPlanningPass(share_mutable_buffers=True), "emit_mutable_buffer_names": True}
    return Case(Tally(), (torch.randn(8),), [(torch.randn(8),) for _ in methods], methods, config=config)


# Other operators


@case
def complex_results():
    return Case(Net(lambda m, x: torch.fft.irfft(torch.fft.rfft(x.tanh())).exp()), (torch.randn(3, 12),))


@case
def dropout_in_training():
    return Case(Net(lambda m, x: F.dropout(x.tanh(), 0.5, training=True).exp()), (torch.randn(4, 8),))


# Dumps that need salvage


@case
def float16_look_alike_outputs():
    def body(m, x):
        y = m.first(x)
        return F.cosine_similarity(y, x.tanh(), -1), torch.isclose(y, x)

    return Case(Net(body, first=nn.Linear(8, 8)).half(), (torch.randn(4, 8).half(),), partitioner=xnnpack())


@case
def float16_run_fails():
    model = Net(lambda m, x, ids: x.tanh() + m.table(ids), table=nn.Embedding(10, 4)).half()
    x = torch.randn(3, 4).half()
    return Case(model, (x, torch.tensor([1, 2, 3])), [(x, torch.tensor(ids)) for ids in ([1, 2, 3], [1, 2, 30])])


@case
def float16_cache_operators():
    runs = [(x.half(), position) for x, position in steps()]
    return Case(CachedAttention().half(), runs[0], runs)


# ExecuTorch's own script

LLAMAS = {
    "llama": "",
    "llama_4bit_xnnpack": "-X --xnnpack-extended-ops -qmode 8da4w --group_size 32 -E 4,32",
    "llama_int8_cache": "-X --xnnpack-extended-ops --quantize_kv_cache",
    "llama_int8_weights": "-qmode int8 -E 8,0",
}


def export_llama(folder, flags):
    """A Llama of one layer: a prefill of three tokens, then three decode steps."""
    from executorch.examples.models.llama import export_llama_lib
    from executorch.examples.models.llama.llama_transformer import construct_transformer
    from executorch.examples.models.llama.model_args import ModelArgs

    sizes = {"dim": 32, "multiple_of": 32, "n_heads": 2, "n_kv_heads": 1, "n_layers": 1, "vocab_size": 32}
    fixed = "--model stories110m -c weights.pth -p sizes.json -d fp32 --max_seq_length 16 --max_context_length 16"
    fixed += " --generate_etrecord -o . -n model.pte -kv --use_sdpa_with_kv_cache"
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        Path("sizes.json").write_text(json.dumps(sizes))
        torch.save(construct_transformer(ModelArgs(**sizes)).state_dict(), "weights.pth")
        export_llama_lib.export_llama(export_llama_lib.build_args_parser().parse_args(f"{fixed} {flags}".split()))
        record, program = Path("etrecord.bin").read_bytes(), Path("model.pte").read_bytes()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.etrecord").write_bytes(record)
    shorten_source_paths(folder / "model.etrecord")
    turns = [([1, 5, 7], 0), ([9], 3), ([20], 4), ([2], 5)]
    run(program, [("forward", (torch.tensor([ids]), torch.tensor([start]))) for ids, start in turns], folder, None)


def lower(case, model, calls, record):
    """Saves the record, and returns the program's bytes."""
    programs = {"forward": torch.export.export(model, case.example, dynamic_shapes=case.dynamic_shapes)}
    for method, arguments in calls:
        if method not in programs:
            with patch_forward(model, getattr(model, method)):
                programs[method] = torch.export.export(model, arguments)
    options = {"compile_config": UNCHECKED, "generate_etrecord": not case.record_after}
    if case.transform:
        edge = case.transform(to_edge(programs, **options))
        for partitioner in case.partitioner:
            edge = edge.to_backend(partitioner)
    else:
        edge = to_edge_transform_and_lower(programs, partitioner=case.partitioner, **options)
    recorded = copy.deepcopy(edge) if case.record_after == "to_backend" else edge
    program = edge.to_executorch(ExecutorchBackendConfig(**case.config))
    if case.record_after:
        generate_etrecord(str(record), recorded, program)
    else:
        program.get_etrecord().save(str(record))
    shorten_source_paths(record)
    return program.buffer


def run(program, calls, folder, culprit):
    """Writes the dump, also of a run that fails, and the truth about it."""
    loaded = Runtime.get().load_program(program, enable_etdump=True, debug_buffer_size=BUFFER_BYTES)
    methods, outputs = {name: loaded.load_method(name) for name in dict(calls)}, []
    try:
        for name, arguments in calls:
            outputs.append([output.clone() for output in methods[name].execute(copy.deepcopy(arguments))])
    except RuntimeError as error:
        print("  the runtime raised:", str(error)[:120])
    buffer = folder / "debug.bin"
    loaded.write_etdump_result_to_file(str(folder / "model.etdp"), str(buffer))
    os.truncate(buffer, len(buffer.read_bytes().rstrip(b"\0")) + 4096)  # the runtime writes its whole buffer
    (folder / "model.pte").write_bytes(program)
    torch.save([arguments for _, arguments in calls], folder / "inputs.pt")
    torch.save(outputs, folder / "outputs.pt")
    truth = {"culprit": culprit, "methods": [method for method, _ in calls], "runs_ended": len(outputs)}
    (folder / "truth.json").write_text(json.dumps(truth, indent=1) + "\n")


def stored_weight(quantized, layer):
    """The integers behind a quantized layer's weight."""
    for node in quantized.graph.nodes:
        in_layer = any(path == layer for path, _ in node.meta.get("nn_module_stack", {}).values())
        if in_layer and node.target in (torch.ops.aten.linear.default, torch.ops.aten.conv2d.default):
            return getattr(quantized, node.args[1].args[0].target)
    raise LookupError(layer)


@torch.no_grad()
def capture(name, root):
    torch.manual_seed(0)
    if name in LLAMAS:
        export_llama(root / name, LLAMAS[name])
        return
    case = CASES[name]()
    runs = case.runs or [case.example]
    calls = list(zip(case.methods or ["forward"] * len(runs), runs, strict=True))
    model = quantize(case.model.eval(), case.example, dynamic=False) if case.int8 else case.model.eval()
    for culprit in dict.fromkeys([None, case.faulty_layer]):
        folder = root / (f"{name}_faulty" if culprit else name)
        folder.mkdir(parents=True, exist_ok=True)
        program = lower(case, copy.deepcopy(model), calls, folder / "model.etrecord")
        if culprit:
            twin = copy.deepcopy(model)
            (stored_weight(twin, culprit) if case.int8 else twin.get_submodule(culprit).weight)[0] *= -1
            with tempfile.TemporaryDirectory() as scratch:
                program = lower(case, twin, calls, Path(scratch) / "model.etrecord")
        run(program, calls, folder, culprit)


if __name__ == "__main__":
    for name in sys.argv[2:] or [*CASES, *LLAMAS]:
        if not (child := os.fork()):  # the runtime may abort
            try:
                capture(name, Path(sys.argv[1]))
            except Exception:
                print("FAILED", name, traceback.format_exc(limit=-3)[-900:], flush=True)
            os._exit(0)
        os.waitpid(child, 0)

"""`memory` on programs that ExecuTorch exports here. The witnesses are the model's own tensors and the file's size."""

import hashlib
import json

import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import ExecutorchBackendConfig, to_edge, to_edge_transform_and_lower
from executorch.exir._serialize._named_data_store import NamedDataStore
from executorch.exir.backend.backend_details import PreprocessResult
from executorch.exir.lowered_backend_module import LoweredBackendModule
from executorch.exir.passes import MemoryPlanningPass
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from torch import nn

from inspector.profiling.memory import memory
from inspector.runtimes.loading import open_program

X = torch.ones(1, 16)
LAYER, CACHE, OTHER = 4 * (16 * 16 + 16), 4 * 1000 * 16, 4 * 500 * 16
DIGEST, LIBRARY = hashlib.sha256(b"").hexdigest(), b"library"
WEIGHTS = bytes(range(65)) * 257  # the bytes of its size are letters, which run on from a key of CUDA's


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 16).requires_grad_(False)
        self.register_buffer("cache", torch.randn(1000, 16))
        self.register_buffer("other", torch.randn(500, 16))

    def forward(self, x):
        y = self.layer(x)
        return self.cache.add_(y).sum(0) + self.other.mul_(y).sum(0)


def measured(program, folder):
    (folder / "model.pte").write_bytes(program.buffer)
    program.write_tensor_data_to_file(str(folder))
    return memory(open_program(folder))


def by_location(found):
    return found.tensors.groupby(["kind", "location"])["bytes"].sum().to_dict()


@pytest.mark.parametrize("partitioners", [[], [XnnpackPartitioner()]], ids=["portable", "xnnpack"])
@pytest.mark.parametrize("place", ["arena", "unplanned"])
@pytest.mark.parametrize("stored", [[], ["cache"]], ids=["blank", "stored"])
def test_state_counts_wherever_it_is(stored, place, partitioners, command, tmp_path):
    config = ExecutorchBackendConfig(
        passes=[InitializedMutableBufferPass(stored)],
        memory_planning_pass=MemoryPlanningPass(alloc_mutable_buffers=place == "arena"),
        emit_mutable_buffer_names=place == "unplanned",
    )
    edge = to_edge_transform_and_lower(torch.export.export(Stateful(), (X,)), partitioner=partitioners)
    found = measured(program := edge.to_executorch(config), tmp_path)
    sizes, totals = by_location(found), found.table("kind").set_index("kind")["bytes"]
    assert sizes["state", place] == totals["state"] == CACHE + OTHER
    assert sizes.get(("weights", "initial state"), 0) == CACHE * len(stored)
    assert sizes["weights", "delegate" if partitioners else "program"] == LAYER
    assert 0 < len(program.buffer) - totals["weights"] < 5000
    assert totals["activations"] == totals["arena"] - (CACHE + OTHER if place == "arena" else 0)
    assert ("must also supply 96 kB" in " ".join(command("memory", tmp_path)[1].split())) == (place == "unplanned")


def delegated(backend, blob, entries, tag=None):
    """A program whose one delegate has this blob and this named data."""
    store = NamedDataStore()
    for key, content in entries.items():
        store.add_named_data(key, content, external_tag=tag if content is WEIGHTS else None)
    inner = to_edge(torch.export.export(nn.ReLU(), (X,))).exported_program()
    result = PreprocessResult(blob, {}, store.get_named_data_store_output())
    lowered = LoweredBackendModule(inner, backend, result.processed_bytes, [], result.data_store_output)
    return to_edge(torch.export.export(nn.Sequential(lowered), (X,), strict=True)).to_executorch()


def metal():
    """As aoti_backend.py writes it, which needs a Mac to run."""
    entries = {f"{DIGEST}_so_blob": LIBRARY, f"{DIGEST}_weights_blob": WEIGHTS}
    return "MetalBackend", "\n".join(entries).encode(), entries


def cuda():
    from executorch.backends.cuda.cuda_weight_collector import CudaWeightEntry, encode_cuda_weight_metadata

    library, key = f"{DIGEST}_so_blob", "cuda_fqn_weight:cuda:layer.weight"
    entry = CudaWeightEntry("layer.weight", key, len(WEIGHTS), 0, 1, 0, (len(WEIGHTS),), (1,))
    return "CudaBackend", encode_cuda_weight_metadata(library, [entry]), {library: LIBRARY, key: WEIGHTS}


@pytest.mark.parametrize(("tag", "location"), [(None, "delegate"), ("weights", "external")])
@pytest.mark.parametrize("form", [metal, cuda])
def test_a_compiled_librarys_weights_count_and_are_unknown_without_their_file(form, tag, location, tmp_path):
    backend, blob, entries = form()
    found = measured(delegated(backend, blob, entries, tag), tmp_path)
    weights = found.tensors.query("kind == 'weights'")
    assert (weights["bytes"].sum(), found.notes) == (len(blob) + len(LIBRARY) + len(WEIGHTS), [])
    assert weights["location"][weights["bytes"].idxmax()] == location
    if tag:
        (tmp_path / "weights.ptd").unlink()
        found = memory(open_program(tmp_path))
        assert found.table("kind").set_index("kind")["bytes"].isna()["weights"]
        assert "put that file beside it" in found.notes[0]


@pytest.mark.parametrize(("tag", "counted"), [(None, len(WEIGHTS)), ("weights", 0)])
def test_named_data_that_no_blob_names_is_never_passed_over(tag, counted, tmp_path):
    blob = json.dumps({"files": ["main.bin"]}).encode()  # Core AI puts its keys together from these
    found = measured(delegated("CoreAIBackend", blob, {f"coreai/{DIGEST}/main.bin": WEIGHTS}, tag), tmp_path)
    assert found.table("kind").set_index("kind")["bytes"]["weights"] == len(blob) + counted
    (note,) = found.notes
    assert f"{len(WEIGHTS):,} bytes" in note


def test_a_core_ml_model_that_methods_share_counts_for_each(tmp_path):
    coremltools = pytest.importorskip("coremltools")
    from executorch.backends.apple.coreml.compiler import CoreMLBackend
    from executorch.backends.apple.coreml.compiler.coreml_preprocess import MULTIMETHOD_WEIGHT_SHARING_STRATEGY
    from executorch.backends.apple.coreml.partition import CoreMLPartitioner

    specs = CoreMLBackend.generate_compile_specs(minimum_deployment_target=coremltools.target.iOS18)
    sharing = MULTIMETHOD_WEIGHT_SHARING_STRATEGY.POSITIONAL
    specs.append(CoreMLBackend.generate_multimethod_weight_sharing_strategy_compile_spec(sharing))
    layer = nn.Linear(256, 256).eval()
    methods = {name: torch.export.export(layer, (torch.ones(rows, 256),)) for name, rows in (("a", 1), ("b", 2))}
    program = to_edge_transform_and_lower(methods, partitioner=[CoreMLPartitioner(compile_specs=specs)]).to_executorch()
    found = measured(program, tmp_path)
    models = found.tensors.query("location == 'delegate'")
    assert (models["method"].tolist(), models["shared"].all(), found.notes) == (["a", "b"], True, [])
    assert models["bytes"].between(2 * 256 * 256, len(program.buffer)).all()  # in float16

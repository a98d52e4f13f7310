"""runner/capture.cpp, built with the command of docs/capturing.md and run on an emulated Cortex-A76."""

import subprocess

import arm64
import pytest
import torch
from backend_faults import faulty, scale
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import ExecutorchBackendConfig, to_edge, to_edge_transform_and_lower
from executorch.exir.passes import MemoryPlanningPass
from target_cases import Cache, Sizes, Tangle, assert_behaves_like, cache_calls, export_sizes, tangled_calls
from torch import nn

import inspector


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    return arm64.build(tmp_path_factory.mktemp("runner"))


@pytest.fixture(scope="module")
def on_the_board(runner):
    """The script of docs/locating.md, which names one input."""

    def run(folder):
        command = [*arm64.qemu("cortex-a76"), "-E", "TIMINGS_ONLY=1", runner, "model.pte", "input0.bin"]
        subprocess.run(command, cwd=folder, check=True)

    return run


@pytest.fixture(scope="module")
def by_the_list(runner):
    def run(folder, setting="TIMINGS_ONLY=1"):
        subprocess.run([*arm64.qemu("cortex-a76"), "-E", setting, runner, "model.pte"], cwd=folder, check=True)

    return run


def test_a_sound_model_is_healthy(runner, tmp_path):
    truth = arm64.capture(arm64.CASES["transformer_float32"], runner, tmp_path)
    assert truth["off_from_eager"] < 1e-5
    diagnosis = inspector.load(tmp_path).diagnose()
    assert diagnosis.verdict == "healthy"
    assert diagnosis.unchecked.empty


def test_a_planted_fault_is_found(runner, tmp_path):
    arm64.capture(arm64.with_fault(arm64.CASES["transformer_float32"], "up"), runner, tmp_path)
    diagnosis = inspector.load(tmp_path).diagnose()
    assert diagnosis.verdict == "faulty"
    (modules,) = diagnosis.culprits["modules"]
    assert "up" in modules


def test_locate_finds_in_int8_what_one_dump_cannot(on_the_board, tmp_path):
    torch.manual_seed(0)
    model, x = arm64.cnn()
    model = arm64.convert(model.eval(), x, "static int8")
    target = inspector.targets.executorch(partitioner=[XnnpackPartitioner()], run=on_the_board)
    assert inspector.capture(model, x, tmp_path, on=target, taps=True).diagnose().verdict == "healthy"
    assert "XnnpackBackend" in set(
        inspector.load(tmp_path / "timings", program=tmp_path / "model.pte").profile()["backend"]
    )
    wrong = faulty(target, lambda program, node: scale(program, node, 0.95), "conv2d_2")
    assert inspector.locate(model, x, on=wrong).findings["module"].tolist() == ["pointwise"]


def test_state_carries_over_with_a_script_for_one_run(on_the_board):
    class Total(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(4))

        def forward(self, x):
            return self.total.add_(x) * 2

    calls = [((torch.randn(4),), {}) for _ in range(3)]
    function = assert_behaves_like(Total(), inspector.targets.executorch(run=on_the_board), calls)
    assert function.nanoseconds > 0


def test_numbers_keywords_and_writes(by_the_list):
    assert_behaves_like(Tangle(), inspector.targets.executorch(run=by_the_list), tangled_calls())


def test_dynamic_shapes(by_the_list):
    calls = [((torch.randn(rows, 3),), {}) for rows in (4, 2, 7)]
    assert_behaves_like(Sizes(), inspector.targets.executorch(run=by_the_list), calls, export_sizes())


def test_external_weights_and_outputs_without_planned_memory(on_the_board):
    planning = MemoryPlanningPass(alloc_graph_input=False, alloc_graph_output=False)
    config = ExecutorchBackendConfig(external_constants=True, memory_planning_pass=planning)
    target = inspector.targets.executorch(
        lower=lambda program: to_edge(program).to_executorch(config), run=on_the_board
    )
    x = torch.randn(1, 3, 5, 5)
    calls = [((x.to(memory_format=torch.channels_last),), {}), ((x,), {})]
    assert_behaves_like(nn.Conv2d(3, 2, 3), target, calls)


def test_a_failed_run_has_the_runtimes_words(on_the_board):
    table = torch.export.export(nn.Embedding(4, 2), (torch.tensor([1]),))
    function = inspector.targets.executorch(run=on_the_board)(table)
    with pytest.raises(RuntimeError, match=r"op_embedding.*forward failed with error 0x12"):
        function(torch.tensor([9]))
    assert function(torch.tensor([1]))[0].shape == (1, 2)


@pytest.fixture(scope="module")
@torch.no_grad()
def cache_program():
    torch.manual_seed(0)
    program = torch.export.export(Cache(), cache_calls()[0][0])
    return to_edge_transform_and_lower(program, generate_etrecord=True).to_executorch()


def test_one_dump_of_several_runs(by_the_list, cache_program, tmp_path):
    cache_program.save(str(tmp_path / "model.pte"))
    cache_program.get_etrecord().save(tmp_path / "model.etrecord")
    runs = [arguments for arguments, _ in cache_calls()]
    torch.save(runs, tmp_path / "inputs.pt")
    (tmp_path / "data").mkdir()
    lines = []
    for run, (x, position) in enumerate(runs):
        x.numpy().tofile(tmp_path / f"data/x{run}")
        position.numpy().tofile(tmp_path / f"data/position{run}")
        lines += ["run", f"tensor data/x{run} 1 8", f"tensor data/position{run}"]
    (tmp_path / "runs.txt").write_text("\n".join(lines))
    by_the_list(tmp_path, "BUFFER_MB=1")
    dump = inspector.load(tmp_path)
    assert len(dump.runs()) == 3
    assert dump.diagnose().verdict == "healthy"


@pytest.mark.parametrize(
    ("lines", "complaint"),
    [
        ("tensor x", "before the first line 'run'"),
        ("run\ntensor x", "takes 2 inputs, and was given 1"),
        ("run\ntensor x 8\nnone", "x needs 2 sizes"),
        ("run\ntensor x 1 4\nnone", "x has 32 bytes, and its shape needs 16"),
        ("run\ntensor y\nnone", "cannot read y"),
        ("run\ntensor x\nint many", "'int many', which is not an input"),
    ],
)
def test_a_wrong_list_is_refused(by_the_list, cache_program, tmp_path, lines, complaint):
    cache_program.save(str(tmp_path / "model.pte"))
    (tmp_path / "x").write_bytes(bytes(32))
    (tmp_path / "runs.txt").write_text(lines)
    with pytest.raises(subprocess.CalledProcessError, match="exit status 2"):
        by_the_list(tmp_path)
    assert complaint in (tmp_path / "results.txt").read_text()

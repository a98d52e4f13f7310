"""targets.executorch(), called directly, with the eager model as witness. test_arm64_capture.py has the C++ runner."""

import gc
import shutil
import subprocess
import time
from pathlib import Path

import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import ExecutorchBackendConfig, to_edge, to_edge_transform_and_lower
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from executorch.runtime import Runtime
from target_cases import (
    LAYOUTS,
    Cache,
    Sizes,
    Tangle,
    assert_behaves_like,
    cache_calls,
    export_sizes,
    interrupted_after,
    tangled_calls,
)
from torch import nn

import inspector
from inspector import InspectorError, targets

X = torch.linspace(-1, 1, 8).reshape(2, 4)


def linear():
    return torch.export.export(nn.Linear(4, 4), (X,))


def configured(**options):
    return lambda program: to_edge(program).to_executorch(ExecutorchBackendConfig(**options))


@pytest.fixture(scope="module")
def lowered_by():
    """Makes targets that share their workers, as each takes seconds to start."""
    lowerings = []
    shared = targets.executorch(lower=lambda program: lowerings.pop()(program))

    def target_for(lower):
        def target(program):
            lowerings.append(lower)
            return shared(program)

        return target

    return target_for


@pytest.fixture(scope="module")
def target(lowered_by):
    return lowered_by(to_edge_transform_and_lower)


def worker_of(function):
    return function._place._worker._process


class TestCalls:
    def test_keywords_constants_writes_and_state(self, target):
        assert_behaves_like(Tangle(), target, tangled_calls())

    def test_a_functional_program(self, target):
        calls = tangled_calls()
        assert_behaves_like(Tangle(), target, calls, torch.export.export(Tangle(), *calls[0]).run_decompositions({}))

    def test_dynamic_shapes(self, target):
        assert_behaves_like(Sizes(), target, [((torch.randn(rows, 3),), {}) for rows in (4, 2, 7)], export_sizes())

    @pytest.mark.parametrize("example", LAYOUTS)
    def test_any_layout_after_an_export_with_any_other(self, target, example):
        calls = [((LAYOUTS[layout](),), {}) for layout in (example, *LAYOUTS)]
        assert_behaves_like(nn.Conv2d(3, 2, 3), target, calls)

    @pytest.mark.parametrize("shape", [(2, 1, 4, 4), (2, 3, 1, 1)])
    def test_a_channels_last_input_that_is_contiguous_too(self, target, shape):
        x = torch.empty(shape, memory_format=torch.channels_last).normal_()
        assert_behaves_like(nn.ReLU(), target, [((x,), {}), ((torch.randn(shape),), {})])

    def test_a_transposed_row(self, target):
        assert_behaves_like(nn.ReLU(), target, [((torch.randn(1, 3).t(),), {})])

    def test_a_transposed_example_with_dynamic_shapes(self, target):
        calls = [((torch.randn(3, rows).t(),), {}) for rows in (4, 7)]
        program = torch.export.export(Sizes(), calls[0][0], dynamic_shapes=({0: torch.export.Dim("rows", max=9)},))
        assert_behaves_like(Sizes(), target, calls, program)

    def test_a_view_that_needs_the_examples_strides(self, target):
        class Flat(nn.Module):
            def forward(self, x):
                return x.t().view(-1).add_(1) * 2

        assert_behaves_like(Flat(), target, [((torch.randn(3, 4).t(),), {})])

    def test_first_values_of_state_are_what_the_lowering_keeps(self, target, lowered_by):
        class Total(nn.Module):
            def __init__(self):
                super().__init__()
                self.register_buffer("total", torch.full((2, 4), 5.0))

            def forward(self, x):
                return self.total.add_(x) * 1.5

        shipped = Runtime.get().load_program(to_edge(torch.export.export(Total(), (X,))).to_executorch().buffer)
        expected = shipped.load_method("forward").execute([X])
        assert not torch.equal(expected[0], Total()(X))
        torch.testing.assert_close(target(torch.export.export(Total(), (X,)))(X), expected)
        keeping = lowered_by(configured(passes=[InitializedMutableBufferPass(["total"])]))
        assert_behaves_like(Total(), keeping, [((X,), {})] * 2)


class TestFiles:
    @pytest.mark.parametrize(("external", "count"), [(True, 1), (lambda node: node.name, 2)])
    def test_weights_in_data_files(self, lowered_by, external, count):
        target = lowered_by(configured(external_constants=external))
        files = assert_behaves_like(nn.Linear(4, 4), target, [((X,), {})]).files()
        assert sum(name.endswith(".ptd") for name in files) == count

    def test_bytes_without_their_weights(self, lowered_by):
        with pytest.raises(InspectorError, match=r"\.ptd file, which lower did not return"):
            lowered_by(lambda program: configured(external_constants=True)(program).buffer)(linear())

    def test_a_lowering_of_another_program(self, lowered_by):
        with pytest.raises(InspectorError, match="has 1 inputs and 1 outputs, where 1 and 2 are needed"):
            lowered_by(lambda program: to_edge(linear()))(export_sizes())

    def test_they_outlive_the_function_and_free_its_worker(self, lowered_by):
        target = lowered_by(lambda program: to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()]))
        function = target(linear())
        assert function.backend == "XnnpackBackend"
        assert list(function.files()) == ["model.pte"]
        function(X)
        function(X)
        files, worker = function.files(), worker_of(function)
        function(X)
        function.files()
        del function
        assert worker_of(target(linear())) is worker
        assert len(inspector.load(bytes(files["timings/model.etdp"].map())).runs()) == 2
        assert files["model.pte"].head(8)[4:6] == b"ET"
        folder = Path(files["model.pte"].name).parent
        del files
        gc.collect()
        assert not folder.exists()


class TestFailures:
    def test_a_failed_run_has_the_runtimes_words(self, target):
        function = target(torch.export.export(nn.Embedding(4, 2), (torch.tensor([1]),)))
        with pytest.raises(RuntimeError, match="op_embedding"):
            function(torch.tensor([9]))

    def test_an_interrupted_worker_is_killed_and_not_replaced_midway(self, target):
        x = torch.randn(1, 64, 256, 256)
        slow = target(torch.export.export(nn.Conv2d(64, 64, 9), (x,)))
        start = time.monotonic()
        with interrupted_after(0.5):
            slow(x)
        assert time.monotonic() - start < 10
        assert worker_of(slow).poll() is not None
        with pytest.raises(RuntimeError, match="interrupted"):
            slow(x)
        assert list(slow.files()) == ["model.pte"]
        del slow
        assert_behaves_like(Cache(), target, cache_calls())

    def test_a_worker_that_died_is_not_replaced_midway(self, target):
        function = target(linear())
        worker_of(function).kill()
        for _ in range(2):
            with pytest.raises(RuntimeError, match="ended with status -9"):
                function(X)


def plain_runner(*shapes_and_types):
    """Knows only model.pte and the .bin files, and starts anew each time. Its inputs have the given shapes."""

    def run(folder):
        inputs = [
            torch.frombuffer(bytearray((folder / f"input{index}.bin").read_bytes()), dtype=dtype).reshape(shape)
            for index, (shape, dtype) in enumerate(shapes_and_types)
        ]
        program = Runtime.get().load_program(folder / "model.pte")
        for index, output in enumerate(program.load_method("forward").execute(inputs)):
            output.numpy().tofile(folder / f"output{index}.bin")

    return run


class TestPlainRunner:
    def test_written_inputs_and_dynamic_shapes(self):
        class Doubling(nn.Module):
            def forward(self, x):
                return x.mul_(2).sum(1)

        rows = torch.export.Dim("rows", max=9)
        program = torch.export.export(Doubling(), (torch.randn(4, 3),), dynamic_shapes=({0: rows},))
        target = targets.executorch(run=plain_runner(((-1, 3), torch.float32)))
        assert_behaves_like(Doubling(), target, [((torch.randn(3, rows).t(),), {}) for rows in (2, 5)], program)

    def test_state_is_refused_from_the_second_run_on_despite_stale_results(self):
        def run(folder):
            plain_runner(((1, 8), torch.float32), ((1,), torch.int64))(folder)
            (folder / "results.txt").write_text("id 0123\nruns 2\n")

        (first, _), (second, _), _ = cache_calls()
        function = targets.executorch(run=run)(torch.export.export(Cache(), first))
        function(*first)
        with pytest.raises(InspectorError, match=r"\(cache\).*restarts that state.*runner/capture\.cpp"):
            function(*second)

    def test_files_survive_a_script_that_fetches_everything_back(self, tmp_path):
        def run(folder):
            shutil.copytree(folder, tmp_path, dirs_exist_ok=True, copy_function=shutil.copyfile)
            plain_runner(((2, 4), torch.float32))(tmp_path)
            shutil.copytree(tmp_path, folder, dirs_exist_ok=True)

        function = targets.executorch(run=run)(linear())
        files = function.files()
        function(X)
        files["model.pte"].check_unchanged()
        with pytest.raises(InspectorError, match="would misread"):
            function(X.int())

    def test_a_command_that_fails(self):
        def run(folder):
            raise subprocess.CalledProcessError(1, "capture", stderr=b"[method.cpp:1] no such kernel\n")

        with pytest.raises(RuntimeError, match=r"no such kernel.*exit status 1"):
            targets.executorch(run=run)(linear())(X)

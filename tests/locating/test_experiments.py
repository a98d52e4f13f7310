"""Which step of a toolchain is at fault, and which layer it fails on. tests/live has real bugs."""

import io
import subprocess
import sys
import time

import numpy as np
import onnx.parser
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import inspector
from inspector import InspectorError
from inspector.locating.halving import fewest
from inspector.targets import compiled, eager, onnxruntime
from inspector.targets.toolchain import BuiltInTarget, Toolchain, ToolchainStep

aten = torch.ops.aten
X = inspector.testing.make_tensor((8, 16), low=-2, high=2, seed=0)


def model_with(layer, width=16):
    torch.manual_seed(0)
    before = nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, width)
    return nn.Sequential(*before, layer, nn.Linear(width, 16), nn.Sigmoid(), nn.Linear(16, 4)).eval()


def sound(program):
    module = program.module()

    def function(*inputs):
        return module(*inputs)

    function.backend = "cpu"
    return function


def other_axis(program):
    for node in program.graph.find_nodes(op="call_function", target=aten.softmax.int):
        node.args = node.args[0], 0
    return sound(program)


def graph_with_other_axis(module, inputs):
    for node in module.graph.find_nodes(op="call_method", target="softmax"):
        node.args = node.args[0], 0
    module.recompile()
    return module


def after_a_linear(program):
    """As a fusion would, it needs the layer before."""
    softmaxes = program.graph.find_nodes(op="call_function", target=aten.softmax.int)
    return (
        other_axis(program) if any(one.args[0].target == aten.linear.default for one in softmaxes) else sound(program)
    )


def refusing(program):
    for node in program.graph.find_nodes(op="call_function", target=aten.softmax.int):
        raise NotImplementedError(f"this compiler has no kernel for {node.name} of {node.meta['val'].shape}")
    return sound(program)


def toolchain(*targets, guilty_passes=(), calls=None):
    """Its steps are first, second and third. The second has the passes a to h."""

    def counted(target):
        return lambda program: (
            (calls.append(len(program.graph.nodes)) if calls is not None else None) or target(program)
        )

    def without(passes):
        return counted(sound if guilty_passes and set(guilty_passes) <= set(passes) else targets[1])

    steps = [
        ToolchainStep(name, counted(target)) for name, target in zip(("first", "second", "third"), targets, strict=True)
    ]
    steps[1] = ToolchainStep("second", steps[1].target, lambda: list("abcdefgh"), without)
    return BuiltInTarget(steps[-1].target, Toolchain(steps))


def first(diagnosis, *columns):
    return diagnosis.findings.iloc[0][list(columns)].tolist()


@given(st.sets(st.integers(0, 39), min_size=1, max_size=4))
def test_halving_finds_just_what_is_needed(needed):
    tries = []
    found = fewest(range(40), lambda chosen: tries.append(chosen) or needed <= set(chosen))
    assert found == sorted(needed)
    assert len(tries) <= 12 * len(needed)


class TestSteps:
    @pytest.mark.parametrize("fault", [other_axis, after_a_linear])
    @pytest.mark.parametrize(("position", "step"), [(0, "first"), (1, "second"), (2, "third")])
    def test_the_first_step_with_the_fault_is_named(self, fault, position, step):
        target = toolchain(*[sound] * position, *[fault] * (3 - position))
        diagnosis = inspector.locate(model_with(nn.Softmax(-1)), X, on=target)
        assert first(diagnosis, "module", "step", "cause") == ["3", step, "other argument"]
        assert f"step    {step}" in repr(diagnosis)

    @pytest.mark.parametrize(("passes", "step"), [("f", "second: f"), ("bg", "second: b and g")])
    def test_its_passes_are_turned_off_by_halves(self, passes, step):
        target = toolchain(sound, other_axis, other_axis, guilty_passes=passes)
        assert first(inspector.locate(model_with(nn.Softmax(-1)), X, on=target), "step") == [step]

    def test_only_a_small_part_is_tried(self):
        calls = []
        inspector.locate(model_with(nn.Softmax(-1)), X, on=toolchain(sound, other_axis, other_axis, calls=calls))
        assert calls[0] > 15
        assert set(calls[-4:]) == {3}  # an input, the softmax and the output

    def test_a_healthy_model_costs_no_experiment(self):
        calls = []
        diagnosis = inspector.locate(model_with(nn.Softmax(-1)), X, on=toolchain(sound, sound, sound, calls=calls))
        assert (diagnosis.verdict, len(calls)) == ("healthy", 1)

    @pytest.mark.parametrize("earlier", [refusing, lambda program: lambda x: [torch.ones_like(x)]])
    def test_it_is_empty_if_the_step_before_cannot_be_cleared(self, earlier):
        target = toolchain(sound, earlier, other_axis)
        assert first(inspector.locate(model_with(nn.Softmax(-1)), X, on=target), "module", "step") == ["3", ""]

    def test_a_fault_that_only_a_buffer_shows(self):
        class Tally(nn.Module):
            def __init__(self):
                super().__init__()
                self.register_buffer("last", torch.zeros(8, 16))

            def forward(self, x):
                self.last.copy_(x.softmax(-1))
                return x

        diagnosis = inspector.locate(model_with(Tally()), X, on=compiled(backend=graph_with_other_axis))
        assert first(diagnosis, "module", "step") == ["3", ""]  # and not dynamo, which is sound

    def test_a_wrapper_keeps_the_steps_but_is_no_step(self):
        def spoiling(program):
            program.state_dict["2.weight"].data.mul_(2)
            return toolchain(sound, sound, sound)(program)

        model, faulty = model_with(nn.Softmax(-1)), toolchain(sound, sound, other_axis)
        assert first(inspector.locate(model, X, on=lambda program: faulty(program)), "step") == ["third"]
        assert first(inspector.locate(model, X, on=spoiling), "module", "step") == ["2", ""]

    def test_a_saved_capture_keeps_it(self, tmp_path, command):
        inspector.locate(model_with(nn.Softmax(-1)), X, on=toolchain(sound, sound, other_axis), folder=tmp_path)
        assert "step    third" in command("diagnose", max(tmp_path.iterdir()))[1]

    def test_a_dump_from_a_device_has_none(self):
        assert inspector.demo().diagnose().findings["step"].tolist() == [""]


class TestCrashes:
    @pytest.mark.parametrize(("target", "step"), [(refusing, ""), (toolchain(sound, refusing, refusing), "second")])
    def test_a_model_that_cannot_be_compiled(self, target, step):
        diagnosis = inspector.locate(model_with(nn.Softmax(-1)), X, on=target)
        assert first(diagnosis, "stage", "module", "cause", "step") == ["failure", "3", "not compiled", step]
        assert "this compiler has no kernel for softmax" in first(diagnosis, "evidence")[0]

    @pytest.mark.parametrize("earlier", [other_axis, lambda program: lambda *inputs: [][0]])
    def test_no_step_is_named_if_an_earlier_one_may_have_led_to_it(self, earlier):
        diagnosis = inspector.locate(model_with(nn.Softmax(-1)), X, on=toolchain(earlier, earlier, refusing))
        assert first(diagnosis, "module", "step") == ["3", ""]

    def test_a_run_that_needs_two_layers_to_fail_has_its_line(self):
        class Gate(nn.Module):
            def forward(self, x):
                return x.cos().exp()

        def target(program):
            exps = program.graph.find_nodes(op="call_function", target=aten.exp.default)
            fails = any(node.args[0].target == aten.cos.default for node in exps)
            return (lambda *inputs: {}["the fused kernel"]) if fails else sound(program)

        diagnosis = inspector.locate(model_with(Gate()), X, on=target)
        assert first(diagnosis, "module", "op", "code") == ["3", "aten.exp.default", "return x.cos().exp()"]

    def test_a_module_that_has_no_export(self):
        class Branching(nn.Module):
            def forward(self, x):
                return x.sin() if x.sum() > 0 else x.cos()

        diagnosis = inspector.locate(model_with(Branching()), X, on=compiled(backend="eager", fullgraph=True))
        assert first(diagnosis, "stage", "module", "step") == ["failure", "3", "dynamo"]

    def test_a_target_that_takes_only_the_whole_model_names_no_layer(self):
        def target(program):
            program.state_dict["6.bias"]
            raise MemoryError("too large")

        diagnosis = inspector.locate(model_with(nn.Tanh()), X, on=target)
        assert (diagnosis.verdict, diagnosis.findings["node"].isna().all()) == ("faulty", True)

    def test_capture_still_raises(self, tmp_path):
        with pytest.raises(InspectorError, match=r"no kernel for softmax.*locate finds the layer"):
            inspector.capture(model_with(nn.Softmax(-1)), X, tmp_path, on=refusing)


class TestBudget:
    def test_with_none_the_plain_run_still_has_its_say(self):
        diagnosis = inspector.locate(model_with(nn.Softmax(-1)), X, on=toolchain(sound, sound, other_axis), budget=0)
        assert (diagnosis.verdict, *first(diagnosis, "step")) == ("faulty", "")
        assert diagnosis.notes[-1].startswith("The search ran out of its budget= of 0 s at: capture 2")

    def test_what_was_found_until_then_is_kept(self, monkeypatch):
        clock = [0]

        def slow(program):
            clock[0] += 100
            return other_axis(program)

        monkeypatch.setattr("inspector.locating.budget.time", type("Clock", (), {"monotonic": lambda: clock[0]}))
        target = toolchain(sound, slow, other_axis, guilty_passes="f")
        diagnosis = inspector.locate(model_with(nn.Softmax(-1)), X, on=target, budget=150)
        assert first(diagnosis, "module", "step") == ["3", "second"]
        assert "of the passes of second" in diagnosis.notes[-1]

    def test_a_negative_one_is_refused(self):
        with pytest.raises(InspectorError, match="budget is -1"):
            inspector.locate(model_with(nn.Tanh()), X, on=eager(), budget=-1)

    def test_a_terminal_is_told_of_the_step_while_it_lasts(self, monkeypatch):
        terminal = type("Terminal", (io.StringIO,), {"isatty": lambda self: True})()
        monkeypatch.setattr("sys.stderr", terminal)
        monkeypatch.setattr("inspector.progress.QUIET_SECONDS", 0.01)

        def waiting(program):
            for _ in range(1000):
                if "up to second" in terminal.getvalue():
                    break
                time.sleep(0.01)
            return sound(program)

        inspector.locate(model_with(nn.Softmax(-1)), X, on=toolchain(sound, waiting, other_axis))
        assert "locating: running the toolchain up to second [00:" in terminal.getvalue()


class TestFiles:
    """ONNX Runtime fuses this into a layer norm, which broadcasts otherwise (microsoft/onnxruntime#31144)."""

    @staticmethod
    def model(size):
        return onnx.parser.parse_model(f"""
            <ir_version: 8, opset_import: ["": 17]>
            g (float[{size}, {size}] x, float[{size}] gain) => (float[{size}, {size}] y)
            <float two = {{2}}, float eps = {{1e-5}}> {{
                ["/in/Tanh"] t = Tanh(x)
                ["/norm/Pow"] p = Pow(t, two)
                ["/norm/ReduceMean"] m = ReduceMean<axes = [-1], keepdims = 0>(p)
                ["/norm/Add"] a = Add(m, eps)
                ["/norm/Sqrt"] s = Sqrt(a)
                ["/norm/Div"] d = Div(t, s)
                ["/norm/Mul"] n = Mul(d, gain)
                ["/out/Sin"] y = Sin(n)
            }}""")

    def test_the_optimizer_the_argument_and_a_small_script(self, tmp_path):
        random = np.random.default_rng(0)
        inputs = {"x": random.standard_normal((300, 300), np.float32), "gain": random.random(300, np.float32)}
        inspector.locate(self.model(300), inputs, on=onnxruntime(), folder=tmp_path / "search")
        (saved,) = (
            folder
            for folder in (tmp_path / "search").iterdir()
            if b"runtime optimizer" in (folder / "model.graph").read_bytes()
        )
        dump = inspector.load(saved)
        step, evidence = first(dump.diagnose(), "step", "evidence")
        assert step == "runtime optimizer: SimplifiedLayerNormFusion"
        assert evidence == "it equals ReduceMean with keepdims=1, not keepdims=0"

        script, *data = dump.repro("NORM", tmp_path / "repro")
        assert dump.repro("(model)", tmp_path / "by its holder")[0].read_text() == script.read_text()
        assert sum(path.stat().st_size for path in data) < 10_000
        done = subprocess.run([sys.executable, script], capture_output=True, text=True)
        assert "AssertionError: output 0 is wrong" in done.stderr

    def test_an_operator_that_the_runtime_lacks(self, tmp_path):
        model = onnx.parser.parse_model("""
            <ir_version: 8, opset_import: ["": 17, "acme": 1]>
            g (float[8, 16] x) => (float[8, 16] y) {
                ["/a/Tanh"] t = Tanh(x)
                ["/b/Magic"] m = acme.Magic(t)
                ["/c/Sin"] y = Sin(m)
            }""")
        diagnosis = inspector.locate(model, X, on=onnxruntime())
        assert first(diagnosis, "stage", "module") == ["failure", "b"]

    def test_the_command_writes_the_script_of_a_saved_crash(self, tmp_path, command):
        model = onnx.parser.parse_model("""
            <ir_version: 8, opset_import: ["": 17]>
            g (double[8, 16] x) => (double[8, 16] y) {
                ["/a/Tanh"] t = Tanh(x)
                ["/b/Asinh"] y = Asinh(t)
            }""")
        inspector.locate(model, X.double(), on=onnxruntime(), folder=tmp_path / "search")
        assert command("repro", max((tmp_path / "search").iterdir()), "b", "-o", tmp_path / "repro")[0] == 0
        assert {path.suffix for path in (tmp_path / "repro").iterdir()} >= {".py", ".onnx"}

"""locate, and capture on a target, with torch itself as the runtime. tests/live has the other runtimes."""

import copy
import subprocess
import sys

import pandas as pd
import pytest
import torch
from backend_faults import FAULTS, faulty, scale
from torch import nn

import inspector
from inspector import InspectorError
from inspector.targets import eager


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.act = nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True)
        self.mix, self.mix_norm, self.last = nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.ReLU()

    def forward(self, x):
        hidden = self.act(self.norm(self.conv(x)))
        return self.last(x + self.mix_norm(self.mix(hidden)))


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.layer = function, nn.Linear(8, 8)
        self.register_buffer("total", torch.zeros(8))
        self.count = 0

    def forward(self, *arguments, **keywords):
        return self.function(self, *arguments, **keywords)


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(Block(), Block(), Block(), nn.Flatten(), nn.Linear(8 * 36, 5)).eval()


X = inspector.testing.make_tensor((1, 8, 6, 6), low=-1, high=1, seed=0)
ROWS = X.reshape(-1, 8)


def plain(program):
    return program.module()


SCALED = faulty(plain, scale, "conv2d_2")


def test_a_sound_model_takes_one_capture(model, tmp_path):
    assert inspector.locate(model, X, on=eager(), folder=tmp_path).verdict == "healthy"
    assert [path.name for path in tmp_path.iterdir()] == ["1-0-taps"]


@pytest.mark.parametrize(
    ("fault", "module", "op", "cause"),
    [
        ("weight packing", "1.conv", "conv2d", "few channels"),
        ("dropped bias", "1.conv", "conv2d", "wrong offset"),
        ("dropped clamp", "1.act", "relu", "missing clamp"),
        ("wrong padding", "1.conv", "conv2d", "spatial border"),
    ],
)
def test_a_fault_of_the_backend_ends_at_its_layer_and_no_neighbour(model, fault, module, op, cause):
    diagnosis = inspector.locate(model, X, on=faulty(plain, FAULTS[fault][1], module))
    assert diagnosis.culprits["layers"].tolist() == [[module]]
    finding = diagnosis.findings.iloc[0]
    assert finding[["stage", "op", "module", "cause"]].tolist() == ["kernel", f"aten.{op}.default", module, cause]
    assert finding["source"].endswith(f"test_locate.py:{Block.forward.__code__.co_firstlineno + 1}")


def test_a_fault_that_taps_hide_is_found_with_fewer(model):
    diagnosis = inspector.locate(model, X, on=faulty(plain, FAULTS["only when fused"][1], "conv2d_3"))
    assert diagnosis.culprits["layers"].tolist() == [["1.mix", "1.mix_norm", "1"]]
    assert "needs them to be fused" in diagnosis.notes[0]


def test_a_fault_that_any_tap_hides_stays_a_finding(model):
    def target(program):
        return plain(program) if len(program.graph_signature.user_outputs) > 1 else SCALED(program)

    diagnosis = inspector.locate(model, X, on=target)
    assert diagnosis.verdict == "faulty"
    assert "was not narrowed" in diagnosis.notes[0]
    assert "inspector.locate" not in repr(diagnosis)


def test_a_target_that_refuses_a_tap_is_searched_with_others(model):
    def target(program):
        if "relu_1" in program.graph_signature.user_outputs:
            raise NotImplementedError("no such output")
        return faulty(plain, scale, "conv2d_4")(program)

    diagnosis = inspector.locate(model, X, on=target)
    assert diagnosis.findings["module"].tolist() == ["2.conv"]
    assert "no such output" in diagnosis.notes[0]


def test_without_taps_no_one_layer_is_blamed(model, tmp_path, command):
    dump = inspector.capture(model, X, tmp_path, on=SCALED)
    assert dump.diagnose().verdict == "inconclusive"  # a target that computes in bfloat16 could be as far off
    diagnosis = dump.diagnose(precision="float32")
    (finding,) = diagnosis.findings.itertuples()
    assert (finding.op, finding.module, pd.isna(finding.source)) == ("target delegate", "", True)
    assert "23 suspect layers" in repr(diagnosis)
    assert finding.remedy == "narrow it down with inspector.locate(model, inputs, on=target)"
    assert "delegate of 23 layers" in command("errors", tmp_path)[1]
    assert "delegate of 23 layers" in command("show", tmp_path, 0)[1]


def test_the_model_and_the_inputs_are_left_as_they_were():
    def writing(self, x):
        self.total.add_(x.mul_(2).sum(0))
        return self.layer(x + self.total).tanh()

    model, rows = Calls(writing), ROWS.clone()
    before = copy.deepcopy(model.state_dict())
    diagnosis = inspector.locate(model, [rows, rows], on=faulty(plain, scale, "linear"))
    assert diagnosis.findings[["run", "module"]].values.tolist() == [[0, "layer"], [1, "layer"]]
    inspector.assert_close((model.state_dict(), rows), (before, ROWS))


def test_keywords_and_nested_outputs():
    model = Calls(lambda self, x, shift, times: {"a": self.layer(x).tanh() + shift, "b": [x * times, None, 3]})
    assert inspector.locate(model, {"x": ROWS, "shift": -ROWS, "times": 2}, on=eager()).verdict == "healthy"


def test_a_program_with_dynamic_shapes():
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))
    program = torch.export.export(model, (ROWS,), dynamic_shapes=({0: torch.export.Dim("rows")},))
    findings = inspector.locate(program, [ROWS, ROWS[:5]], on=faulty(plain, scale, "linear_1")).findings
    assert findings[["run", "module", "cause"]].values.tolist() == [[0, "2", "wrong scale"], [1, "2", "wrong scale"]]


class TestPrecision:
    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
    def test_rounding_is_no_fault_and_hides_none(self, model, dtype):
        assert inspector.locate(model, X, on=eager(dtype=dtype)).verdict == "healthy"
        slightly = faulty(eager(dtype=dtype), lambda program, node: scale(program, node, 1.03), "conv2d_2")
        assert inspector.locate(model, X, on=slightly).findings["module"].tolist() == ["1.conv"]

    def test_a_difference_that_bfloat16_loses_ends_at_its_operator(self):
        model = Calls(lambda self, x: ((self.layer(x) + 300) - 300).tanh())
        findings = inspector.locate(model, ROWS, on=eager(dtype=torch.bfloat16)).findings
        assert findings[["stage", "op", "cause"]].values.tolist() == [["precision", "aten.sub.Tensor", "rounding"]]

    def test_an_overflow_of_float16_ends_at_its_operator(self):
        model = Calls(lambda self, x: (self.layer(x) * 1000).square().sqrt())
        findings = inspector.locate(model, ROWS, on=eager(dtype=torch.float16)).findings
        assert findings[["op", "cause"]].values.tolist() == [["aten.square.default", "overflow"]]

    def test_a_callable_that_computes_in_bfloat16_throughout_is_sound(self, model):
        diagnosis = inspector.locate(model, X, on=lambda program: eager(dtype=torch.bfloat16)(program).function)
        assert diagnosis.verdict == "healthy"
        assert any("test program shows that the target computes in bfloat16" in note for note in diagnosis.notes)

    def test_one_layer_that_is_off_by_as_little_is_not(self, model):
        slightly = faulty(plain, lambda program, node: scale(program, node, 1.001), "conv2d_2")
        assert inspector.locate(model, X, on=slightly).findings["module"].tolist() == ["1.conv"]


class TestBadInput:
    def test_a_model_that_cannot_be_exported(self):
        with pytest.raises(InspectorError, match=r"(?s)cannot export the model: .*data-dependent.*submodule"):
            inspector.locate(Calls(lambda self, x: x if x.sum() > 0 else -x), ROWS, on=plain)

    @pytest.mark.parametrize(
        ("target", "message"),
        [
            (lambda program: 1 / 0, "cannot take the model: ZeroDivisionError.*check the target"),
            (lambda program: None, "must return a function"),
            (lambda program: lambda x: (), "returned 0 tensors"),
            ("xnnpack", "the target is a str"),
            (eager, r"call it: eager\(\)"),
        ],
    )
    def test_a_target_that_does_not_work(self, model, target, message):
        with pytest.raises(InspectorError, match=message):
            inspector.locate(model, X, on=target)

    def test_a_run_that_raises_is_a_finding(self, model):
        findings = inspector.locate(model, X, on=lambda program: lambda x: x[2]).findings
        assert findings["stage"].tolist() == ["failure"]
        assert "IndexError" in findings["evidence"][0]

    def test_an_output_of_another_shape_is_not_healthy(self, model):
        findings = inspector.locate(model, X, on=lambda program: lambda x: [x] * 40).findings
        assert "wrong shape" in set(findings["cause"])

    def test_a_missing_runtime_or_device(self, monkeypatch):
        monkeypatch.setitem(sys.modules, "onnxruntime", None)
        with pytest.raises(InspectorError, match=r"needs onnxruntime.*\[onnxruntime\]"):
            inspector.targets.onnxruntime()
        with pytest.raises(InspectorError, match="cannot use npu"):
            eager(device="npu")

    def test_a_folder_with_other_files_is_kept(self, model, copy_of):
        with pytest.raises(InspectorError, match="choose another folder"):
            inspector.capture(model, X, copy_of("cnn"), on=eager())


class TestFolder:
    @pytest.mark.parametrize(
        ("taps", "modules"),
        [
            ("1", ["1.act", "1.mix", "1.last"]),
            ("0.*", ["0.conv", "0.mix", "0"]),
            ("0.conv", ["0.conv"]),
            (["conv2d"], ["0.conv"]),
        ],
    )
    def test_taps_by_name(self, model, tmp_path, taps, modules):
        assert inspector.capture(model, X, tmp_path, on=eager(), taps=taps).errors()["module"].tolist()[:-1] == modules

    def test_a_tap_is_the_value_that_the_model_has_there(self, model, tmp_path):
        dump = inspector.capture(model, X, tmp_path, on=eager(), taps=True)
        inspector.assert_close((dump.tensor("0.last"), dump.outputs()), (model[0](X), [model(X)]))

    def test_a_misspelt_tap(self, model, tmp_path):
        with pytest.raises(InspectorError, match=r"nothing to tap in '1\.cnov'.*1\.conv"):
            inspector.capture(model, X, tmp_path, on=eager(), taps="1.cnov")

    def test_every_verb_reads_it(self, model, tmp_path, command):
        sound, wrong = tmp_path / "farm" / "sound", tmp_path / "farm" / "wrong"
        inspector.capture(model, X, sound, on=plain, taps=True)
        inspector.capture(model, X, wrong, on=SCALED, taps=True)
        expectations = [
            (1, "conv2d in 1.conv", "diagnose", wrong),
            (0, "1.mix", "errors", wrong),
            (0, "FAULTY", "show", wrong, "1.conv"),
            (0, "", "report", wrong, "-o", tmp_path / "report.html"),
            (0, "", "repro", wrong, "1.conv", "-o", tmp_path / "repro"),
            (0, "", "info", wrong),
            (0, "", "profile", wrong),
            (1, "1.conv", "diff", sound, wrong),
            (0, "1.conv", "batch", tmp_path / "farm", "-o", tmp_path / "tables"),
        ]
        for status, text, *arguments in expectations:
            found = command(*arguments)
            assert (found[0], text in found[1]) == (status, True), (arguments, found)
        result = subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=tmp_path / "repro", capture_output=True)
        assert b"1 failed, 1 passed" in result.stdout


class TestCommand:
    def test_a_saved_program(self, tmp_path, command):
        model, file = Calls(lambda self, x: (self.layer(x) * 1000).square().sqrt()), tmp_path / "model.pt2"
        torch.export.save(torch.export.export(model, (ROWS,)), file)
        assert command("locate", file, "--on", "eager")[0] == 0
        status, text, _ = command("locate", file, "--on", "eager", "--dtype", "float16", "-o", tmp_path / "kept")
        assert (status, "square" in text) == (1, True)
        assert len(list((tmp_path / "kept").iterdir())) == 2
        torch.save((ROWS, ROWS), tmp_path / "two.pt")
        assert "does not fit" in command("locate", file, "--on", "eager", "--inputs", tmp_path / "two.pt")[2]
        torch.save((ROWS * 2,), tmp_path / "one.pt")
        assert command("locate", file, "--on", "eager", "--inputs", tmp_path / "one.pt")[0] == 0

    def test_another_file(self, tmp_path, command):
        (tmp_path / "model.pt2").write_text("text")
        status, _, error = command("locate", tmp_path / "model.pt2", "--on", "eager")
        assert (status, "torch.export.save" in error) == (2, True)


class TestCompiledModels:
    def test_capture(self, model, tmp_path):
        dump = inspector.capture(torch.compile(model, backend="eager"), X, tmp_path)
        inspector.assert_close(dump.tensor("0.last"), model[0](X))
        assert "0.last" in set(dump.profile()["module"])

    def test_validate_keeps_its_own_code_from_the_compiler(self, model):
        files = set()

        def backend(graph, inputs):
            files.update(node.meta.get("stack_trace") or "" for node in graph.graph.nodes)
            return graph

        torch.compiler.reset()
        validator, compiled = inspector.validate(copy.deepcopy(model)), torch.compile(model, backend=backend)
        with validator.submodules(compiled, only="*.conv"), torch.no_grad():
            compiled(X)
        assert files
        assert not any("/inspector/" in trace for trace in files)


def test_a_newcomers_mistakes_are_named():
    model, x, eager = torch.nn.Linear(2, 2).eval(), torch.ones(2), inspector.targets.eager
    mistakes = {
        "such as torch.float16": lambda: eager(dtype="float16"),
        "the target is a Linear": lambda: inspector.locate(model, x, on=model),
        "the model itself fails on the inputs": lambda: inspector.locate(model, x.long(), on=eager()),
        "A list has one entry for each run": lambda: inspector.locate(model, [x, 1.0], on=eager()),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(inspector.InspectorError, match=message):
            mistake()


def test_attention_that_rounds_its_scores_to_bfloat16_is_sound():
    class Attention(torch.nn.Module):
        def forward(self, q, k, v):
            return torch.nn.functional.scaled_dot_product_attention(q, k, v)

    def stepwise(*inputs):
        q, k, v = (tensor.bfloat16() for tensor in inputs)
        return ((q @ k.mT / 8).softmax(-1) @ v).float()

    torch.manual_seed(0)
    shared = torch.randn(1, 4, 1, 64)  # as in trained models, it makes every score large
    inputs = (*(shared + torch.randn(1, 4, 32, 64) * 0.5 for _ in range(2)), torch.randn(1, 4, 32, 64))

    def verdict(function, **stated):
        return inspector.locate(Attention().eval(), inputs, on=lambda _: function, **stated).verdict

    assert verdict(stepwise) == "inconclusive"  # this target cannot run a test program
    assert verdict(stepwise, precision="bfloat16") == "healthy"
    assert verdict(lambda q, k, v: stepwise(q * 1.2, k, v), precision="bfloat16") == "faulty"

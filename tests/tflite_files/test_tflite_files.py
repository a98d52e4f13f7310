"""A .tflite file as the model, on LiteRT's CPU. tests/gpu has the GPU, and files of the real converter."""

import gzip
import subprocess
import sys

import numpy as np
import pytest
import torch
from tflite_models import (
    HEAD,
    IMAGE,
    NAMES,
    STEP,
    Builder,
    image_for,
    network,
    on_interpreter,
    op_of,
    packed,
    schema,
    unpacked,
    with_scaled_weights,
)

import inspector
from inspector import InspectorError
from inspector.cli.main import main
from inspector.replay.operators import REGISTERED
from inspector.targets import litert
from inspector.tflite.origins import module_of

FORMS = ("float", "float16", "weights", "dynamic", "int8", "int8 borders")


def scaling(name, factor=0.8, target=None):
    return lambda content: (target or litert())(with_scaled_weights(content, name, factor))


def named(diagnosis):
    return diagnosis.findings[["op", "module"]].to_numpy().tolist()


@pytest.mark.parametrize("form", FORMS)
class TestEachForm:
    def test_it_is_healthy_with_every_operator_judged(self, form):
        diagnosis = inspector.locate(network(form), image_for(form), on=litert())
        assert (diagnosis.verdict, len(diagnosis.unchecked)) == ("healthy", 0)
        assert {"CONV_2D", "DEPTHWISE_CONV_2D", "ADD", "MEAN", "FULLY_CONNECTED"} <= set(diagnosis.dump.errors()["op"])

    @pytest.mark.parametrize(
        ("name", "expected"),
        [(NAMES[1], ["DEPTHWISE_CONV_2D", "net.block"]), (NAMES[2], ["CONV_2D", "net.block.mix"])],
    )
    def test_a_fault_is_named_alone(self, form, name, expected):
        assert named(inspector.locate(network(form), image_for(form), on=scaling(name))) == [expected]

    def test_the_oracle_gives_what_the_whole_file_does_on_the_reference_kernels(self, form, tmp_path):
        dump = inspector.capture(network(form), image_for(form), tmp_path, on=on_interpreter)
        (error,) = dump.output_errors()["rel_l2"]
        assert error == 0 if form in ("float", "float16", "weights") else error < 0.03

    def test_its_repro_runs_on_the_runtime(self, form, tmp_path):
        diagnosis = inspector.locate(network(form), image_for(form), on=scaling(NAMES[2]))
        diagnosis.dump.repro(diagnosis.findings["node"][0], tmp_path)
        done = subprocess.run([sys.executable, "-m", "pytest", "-rA", tmp_path], capture_output=True, text=True)
        passed, failed = [line for line in done.stdout.splitlines() if line.startswith(("PASSED", "FAILED"))]
        assert passed.startswith("PASSED")
        assert failed.startswith("FAILED")
        assert "test_what_the_target_gave" in failed


def test_float16_weights_do_not_excuse_float16_errors():
    assert named(inspector.locate(network("float16"), IMAGE, on=scaling(HEAD, 1.001))) == [
        ["FULLY_CONNECTED", "net.head"]
    ]


def test_dynamic_int8_does_not_excuse_a_dropped_bias():
    def without_bias(content):
        model = unpacked(content)
        (head,) = (one for one in model.subgraphs[0].operators if op_of(model, one) == "FULLY_CONNECTED")
        head.inputs = [*head.inputs[:2], -1]
        return litert()(packed(model))

    assert named(inspector.locate(network("dynamic"), IMAGE, on=without_bias)) == [["FULLY_CONNECTED", "net.head"]]


@pytest.mark.parametrize(("factor", "verdict"), [(1, "healthy"), (2, "faulty")])
def test_a_result_with_no_dimensions_is_judged(factor, verdict):
    def target(content):
        run = on_interpreter(content)
        return lambda x: [np.asarray(result * (factor if result.ndim == 0 else 1)) for result in run(x)]

    b = Builder()
    y = b.op("EXP", [b.input("x", [4, 8])], "y", [4, 8])
    content = b.returns(b.op("SUM", [y, b.constant([0, 1])], "total", [], options=schema.ReducerOptionsT()))
    assert inspector.locate(content, b.weights(4, 8), on=target).verdict == verdict


def test_a_quantized_tap_shows_real_numbers():
    floats, integers = (inspector.locate(network(form), IMAGE, on=litert()).dump for form in ("float", "int8"))
    stem = integers.tensor(integers.errors().query("module == 'net.stem'")["node"].iloc[0])
    assert (stem - floats.tensor("CONV_2D@0")).abs().max() < 2 * STEP


def test_channels_are_on_the_last_axis():
    def one_channel_off(content):
        model = unpacked(content)
        graph = model.subgraphs[0]
        bias = model.buffers[graph.tensors[graph.operators[1].inputs[2]].buffer]
        bias.data = (bias.data.view(np.float32) + np.eye(16, dtype=np.float32)[5]).view(np.uint8)
        return litert()(packed(model))

    diagnosis = inspector.locate(network(), IMAGE, on=one_channel_off)
    assert diagnosis.findings["evidence"][0].startswith("every wrong element is in channel 5 of 16")
    assert "Channel 5 of 16" in repr(diagnosis.dump.show("DEPTHWISE_CONV_2D@1"))


class TestOwnTargets:
    @pytest.mark.parametrize("signature", ["serving_default", None])
    def test_an_interpreter_will_do(self, signature):
        content = network(signature=signature)
        assert inspector.locate(content, IMAGE, on=on_interpreter).verdict == "healthy"
        faulty = inspector.locate(content, IMAGE, on=scaling(NAMES[0], 1.001, on_interpreter))
        assert named(faulty) == [["CONV_2D", "net.stem"]]

    def test_a_signature_runner_will_do(self):
        from ai_edge_litert.interpreter import Interpreter

        def target(content):
            return Interpreter(model_content=content).get_signature_runner()

        assert inspector.locate(network(), {"args_0": IMAGE}, on=target).verdict == "healthy"

    def test_the_plain_run_gets_the_files_own_bytes(self):
        content, seen = network() + b"metadata", []
        inspector.locate(content, IMAGE, on=lambda given: seen.append(given) or litert()(given))
        assert seen[0] == content

    def test_another_runtime_refuses_it(self):
        with pytest.raises(InspectorError, match=r"litert\(\) for a .tflite"):
            inspector.locate(network(), IMAGE, on=inspector.targets.eager())
        with pytest.raises(InspectorError, match=r"litert\(\)"):
            inspector.locate(network(), IMAGE, on=inspector.targets.onnxruntime())


class TestSignatures:
    @staticmethod
    def three():
        b = Builder()
        network(signature="classify", builder=b)
        for key, op in (("squash", "TANH"), ("gate", "LOGISTIC")):
            b.begin()
            content = b.returns(
                b.op(op, [b.op("NEG", [b.input("x", [4, 8])], "n", [4, 8])], "y", [4, 8]), signature=key
            )
        return content

    def test_the_inputs_choose_one_and_the_others_are_named(self):
        diagnosis = inspector.locate(self.three(), IMAGE, on=litert())
        assert diagnosis.verdict == "healthy"
        assert "also has squash, gate, which did not run" in " ".join(repr(diagnosis).split())

    @pytest.mark.parametrize("target", [litert, lambda: on_interpreter])
    def test_a_later_one_is_run_by_its_name(self, target):
        x = IMAGE.flatten()[:32].reshape(4, 8)
        dump = inspector.locate(self.three(), x, on=target(), signature="gate").dump
        torch.testing.assert_close(dump.outputs()[0], torch.from_numpy(-x).sigmoid())
        assert dump.diagnose().verdict == "healthy"

    @pytest.mark.parametrize(
        ("shape", "key", "message"),
        [
            ((4, 8), None, "fit the signatures squash, gate; choose one with signature="),
            ((4, 8), "other", "has no signature 'other', only classify, squash, gate"),
            ((3,), None, r"signature classify: needs args_0 as float32\[1, 12, 12, 3\]"),
        ],
    )
    def test_what_does_not_choose_one_is_refused(self, shape, key, message):
        with pytest.raises(InspectorError, match=message):
            inspector.locate(self.three(), np.zeros(shape, np.float32), on=litert(), signature=key)


@pytest.mark.parametrize("signature", ["serving_default", None])
def test_sizes_that_the_file_leaves_open_may_differ_by_run(signature):
    b = Builder()
    y = b.op("FULLY_CONNECTED", [b.input("x", [-1, 8]), b.constant(b.weights(4, 8)), -1], "fc/MatMul", [-1, 4])
    content = b.returns(b.op("TANH", [y], "y", [-1, 4]), signature=signature)
    runs = [b.weights(rows, 8) for rows in (3, 5)]
    assert inspector.locate(content, runs, on=litert()).verdict == "healthy"
    assert named(inspector.locate(content, runs, on=scaling("fc/MatMul"))) == [["FULLY_CONNECTED", "fc"]] * 2


class TestCustomOperators:
    @staticmethod
    def content():
        b = Builder()
        y = b.op("Doubled", [b.op("TANH", [b.input("x", IMAGE.shape)], "a", IMAGE.shape)], "b", IMAGE.shape)
        return b.returns(b.op("EXP", [y], "c", IMAGE.shape))

    @staticmethod
    def with_its_kernel(content):
        model = unpacked(content)
        (operator,) = (operator for operator in model.subgraphs[0].operators if operator.opcodeIndex == 1)
        model.operatorCodes[1] = schema.OperatorCodeT()  # ADD
        operator.inputs = [*operator.inputs] * 2
        return litert()(packed(model))

    def test_it_is_named_and_never_passed(self):
        diagnosis = inspector.locate(self.content(), IMAGE, on=self.with_its_kernel)
        assert (diagnosis.verdict, diagnosis.unchecked["op"].tolist()) == ("inconclusive", ["Doubled"])

    @pytest.mark.parametrize(("factor", "verdict"), [(2, "healthy"), (3, "faulty")])
    def test_it_can_be_given_a_reference(self, monkeypatch, factor, verdict):
        monkeypatch.setitem(REGISTERED, "Doubled", None)
        inspector.extend.register_operator("Doubled", lambda x: factor * x)
        assert inspector.locate(self.content(), IMAGE, on=self.with_its_kernel).verdict == verdict

    def test_a_runtime_that_lacks_it_says_so(self):
        findings = inspector.locate(self.content(), IMAGE, on=litert()).findings
        assert findings[["stage", "op"]].to_numpy().tolist() == [["failure", "Doubled"]]
        assert "unresolved custom op: Doubled" in findings["evidence"][0]


class TestTwoFiles:
    @pytest.mark.parametrize("form", ["weights", "dynamic", "int8", "int8 borders"])
    def test_the_layer_that_loses_most_is_ranked_first(self, form, tmp_path):
        dump = inspector.capture(network(form, loud_row=-60), image_for(form), tmp_path, on=litert())
        table = dump.quantization(float_model=network(loud_row=-60))
        assert table["layer"][0] == "net.block.mix"
        (exact,), (output,) = on_interpreter(network(loud_row=-60))(IMAGE), dump.outputs()
        output = (output + 3) * STEP if form == "int8 borders" else output
        error = np.linalg.norm(output.numpy() - exact) / np.linalg.norm(exact)
        assert table["device_error"][0] == pytest.approx(error, rel=0.1)
        assert table["output_error"][0] == pytest.approx(error, rel=0.1)

    @pytest.mark.parametrize("form", ["dynamic", "int8 borders"])
    def test_repair_says_what_to_change_and_that_it_was_not_run(self, form):
        files = network(form, loud_row=-60), network(loud_row=-60)
        repaired = inspector.repair(files[0], image_for(form), on=litert(), float_model=files[1], goal=0.001)
        assert (repaired.verdict, repaired.code) == ("not repaired", "")
        assert repaired.trials["error"][0] < 1
        assert any("in float: net.block.mix" in note and "was not run" in note for note in repaired.notes)

    def test_float16_weights_are_ranked(self, tmp_path):
        table = inspector.capture(network("float16"), IMAGE, tmp_path, on=litert()).quantization(float_model=network())
        assert (len(table), set(table["bits"])) == (4, {16})
        assert table["impact"].between(1e-5, 1e-3).all()

    def test_another_model_is_refused(self, tmp_path):
        dump = inspector.capture(network("int8"), IMAGE, tmp_path, on=litert())
        with pytest.raises(InspectorError, match="other inputs or outputs"):
            dump.quantization(float_model=TestCustomOperators.content())
        with pytest.raises(InspectorError, match="is quantized itself"):
            dump.quantization(float_model=network("int8"))


class TestBadFiles:
    @pytest.mark.parametrize("share", [0, 0.001, 0.01, 0.3, 0.6, 0.9, 0.999])
    def test_a_cut_file_is_refused(self, share, tmp_path):
        content = network()
        (path := tmp_path / "model.tflite").write_bytes(content[: int(share * len(content))])
        with pytest.raises(InspectorError, match=r"model\.tflite: (cut short|not a \.tflite|is empty)"):
            inspector.locate(path, IMAGE, on=litert())

    def test_a_damaged_file_gives_an_error_or_a_verdict(self):
        content, random, target, outcomes = network(), np.random.default_rng(0), litert(), set()
        for _ in range(40):
            damaged = bytearray(content)
            damaged[random.integers(len(content) - 2200, len(content))] = random.integers(256)
            try:
                outcomes.add(inspector.locate(bytes(damaged), IMAGE, on=target).verdict)
            except InspectorError:
                outcomes.add("refused")
        assert "refused" in outcomes

    def test_without_inputs_it_says_what_it_needs(self):
        with pytest.raises(InspectorError, match=r"needs args_0 as int8\[1, 12, 12, 3\]"):
            inspector.locate(network("int8 borders"), on=litert())

    @pytest.mark.parametrize("name", ["MODEL.TFLITE", "model.lite", "model.tflite.gz"])
    def test_another_name_will_do(self, name, tmp_path):
        (tmp_path / name).write_bytes(gzip.compress(network()) if name.endswith("gz") else network())
        assert inspector.locate(tmp_path / name, IMAGE, on=litert()).verdict == "healthy"

    def test_a_missing_library_gives_its_install_command(self, monkeypatch):
        monkeypatch.setitem(sys.modules, "ai_edge_litert", None)
        with pytest.raises(InspectorError, match=r'pip install "\.\[litert\]"'):
            litert()


def test_every_verb_reads_its_capture(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for form in ("float", "int8"):
        (tmp_path / f"{form}.tflite").write_bytes(network(form))
    np.savez("inputs.npz", args_0=IMAGE)
    assert main(["locate", "int8.tflite", "--on", "litert", "--inputs", "inputs.npz", "-o", "search"]) == 0
    sound = str(next(tmp_path.glob("search/2-*")))
    inspector.capture("int8.tflite", IMAGE, "faulty", on=scaling(NAMES[2]), taps=True)
    commands = {
        "info faulty": 0,
        "diagnose faulty": 1,
        "errors faulty": 0,
        "show faulty net.block.mix": 0,
        "repro faulty net.block.mix -o repro": 0,
        "plot faulty -o errors.png": 0,
        "quantization faulty --float-model float.tflite": 0,
        "report faulty --float-model float.tflite -o report.html": 0,
        f"diff {sound} faulty": 1,
    }
    assert {command: main(command.split()) for command in commands} == commands
    printed = capsys.readouterr().out
    assert "instruction" not in printed
    assert "delegate" not in printed


@pytest.mark.parametrize(
    ("op", "name", "module"),
    [
        ("CONV_2D", "model/re_lu/Relu6;model/bn/FusedBatchNormV3;model/conv2d_1/Conv2D", "model.conv2d_1"),
        ("ADD", "add_1", "add_1"),
        ("CONV_2D", "a.Net/torch.nn.ReLU_act;;a.Net/my.Block_up_1/torch.nn.modules.conv.Conv2d_0;1", "up_1.0"),
        ("MUL", "__main__.Net;12", ""),
        ("SOFTMAX", "serving_default_output_0_output", None),
        ("SOFTMAX", "StatefulPartitionedCall:0", None),
    ],
)
def test_modules_come_from_the_names_of_tensors(op, name, module):
    assert module_of(op, [name]) == module

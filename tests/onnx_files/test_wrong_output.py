"""`locate` and `capture` on ONNX files, on ONNX Runtime."""

import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from cases import DATA
from onnx_models import X, editing, normal, parsed, perceptron, places, runtime, saved, scaling, swapping

import inspector
from inspector.replay import operators

ROWS = X[0]


@pytest.fixture
def path(tmp_path):
    return saved(perceptron(), tmp_path / "model.onnx")


def test_a_sound_file_has_every_node_judged(path):
    diagnosis = inspector.locate(path, {"x": X}, on=runtime())
    errors = diagnosis.dump.errors()
    assert (diagnosis.verdict, len(errors), len(diagnosis.unchecked)) == ("healthy", 9, 0)
    assert errors.loc[3, ["node", "op", "module"]].tolist() == ["/layers.1/dense/MatMul", "MatMul", "layers.1.dense"]
    np.testing.assert_array_equal(
        diagnosis.dump.outputs()[0], onnxruntime.InferenceSession(path).run(None, {"x": X})[0]
    )


def test_a_fault_is_named_alone(path):
    findings = inspector.locate(path, {"x": X}, on=scaling("w1")).findings
    assert findings[["node", "module", "cause"]].values.tolist() == [
        ["/layers.1/dense/MatMul", "layers.1.dense", "wrong scale"]
    ]


def test_runs_may_differ_in_size(path):
    findings = inspector.locate(path, [X, X[:1, :3]], on=scaling("b2")).findings
    assert findings[["run", "op"]].values.tolist() == [[0, "Add"], [1, "Add"]]


def test_a_fault_that_needs_a_fusion_stays(path):
    def edit(model):
        if not any(output.name == "p1" for output in model.graph.output):
            model.graph.node[4].op_type = "Sub"

    diagnosis = inspector.locate(path, X, on=editing(edit))
    assert diagnosis.findings["module"].tolist() == ["layers.1.dense"]
    assert "needs them to be fused" in diagnosis.notes[0]


@pytest.mark.parametrize("inputs", [{"x": X}, (X,), {"x": torch.from_numpy(X)}], ids=["named", "placed", "torch"])
@pytest.mark.parametrize("form", ["keywords", "positions", "dictionary"])
def test_a_target_of_ones_own_may_take_and_give_values_either_way(path, inputs, form):
    def target(model):
        session, names = (
            onnxruntime.InferenceSession(model.SerializeToString()),
            [one.name for one in model.graph.output],
        )
        return {
            "keywords": lambda **feeds: session.run(None, {"x": np.asarray(feeds["x"])}),
            "positions": lambda *values: session.run(None, {"x": np.asarray(values[0])}),
            "dictionary": lambda x: dict(sorted(zip(names, session.run(None, {"x": np.asarray(x)}), strict=True))),
        }[form]

    assert inspector.locate(path, inputs, on=target).verdict == "healthy"


def test_a_proto_is_left_as_it_was():
    model = perceptron()
    assert inspector.locate(model, X, on=scaling("w0")).verdict == "faulty"
    assert model == perceptron()


BRANCH = """g (float[6, 32] x, bool c) => (float[6, 32] y) {
    a = Tanh(x)
    y = If(c) <
        then_branch = t () => (float[6, 32] r) { p = MatMul(a, w)  s = Sin(p)  r = Add(s, x) },
        else_branch = e () => (float[6, 32] r) { p = Abs(a)  r = Neg(p) }
    >
}"""
LOOP = """g (float[6, 32] x, int64 n) => (float[6, 32] y, float[?, 6, 32] each) {
    a = Tanh(x)
    y, each = Loop(n, , a) <body = b (int64 i, bool on, float[6, 32] h)
            => (bool go, float[6, 32] new, float[6, 32] one) {
        go = Identity(on)  p = MatMul(h, w)  new = Sin(p)  one = Add(new, x)
    }>
}"""
SCAN = """g (float[6, 32] x) => (float[32] y, float[32, 6] each) {
    start = ReduceMean<axes = [0], keepdims = 0>(x)
    y, each = Scan(start, x) <num_scan_inputs = 1, scan_input_directions = [1], scan_output_axes = [1],
        body = b (float[32] h, float[32] row) => (float[32] new, float[32] one) {
            p = MatMul(h, w)  s = Add(p, row)  new = Sin(s)  one = Neg(new)
        }>
}"""
CALLS = """g (float[6, 32] x) => (float[6, 32] y) {
    [first] a = local.Block<slope = 0.1>(x, w)
    [second] y = local.Outer(a, w)
}
<domain: "local", opset_import: ["": 17]> Block <slope> (x, w) => (y) {
    p = MatMul(x, w)  y = LeakyRelu<alpha: float = @slope>(p)
}
<domain: "local", opset_import: ["": 17, "local": 1]> Outer (x, w) => (y) {
    b = local.Block<slope = 0.3>(x, w)  y = Sin(b)
}"""
YES, NO = np.array(True), np.array(False)


@pytest.mark.parametrize(
    ("text", "inputs", "place"),
    [
        (BRANCH, (ROWS, YES), ["Sin", "Sin_1"]),
        (BRANCH, [(ROWS, YES), (ROWS, NO)], ["If", "If_1"]),
        (LOOP, (ROWS, np.array(3)), ["Loop", "Loop_1"]),
        (SCAN, ROWS, ["Scan", "Scan_1"]),
        (CALLS, ROWS, ["Sin", "second/Sin_1"]),
    ],
    ids=["one branch", "both branches", "loop", "scan", "functions"],
)
def test_control_flow_and_functions(text, inputs, place, tmp_path):
    model = parsed(text, w=normal(32, 32))
    sound = inspector.locate(model, inputs, on=runtime(), folder=tmp_path)
    assert (sound.verdict, len(sound.unchecked)) == ("healthy", 0)
    assert inspector.load(tmp_path / sound.notes[-1].rstrip(".").rpartition("/")[2]).diagnose().verdict == "healthy"
    faulty = inspector.locate(model, inputs, on=swapping("Sin", "Cos"))
    assert places(faulty)[0] == place
    (file, *_) = faulty.dump.repro(place[1], tmp_path / "repro")
    assert inspector.locate(file, file.with_suffix(".inputs.npz"), on=runtime()).verdict == "healthy"


def test_shapes_that_depend_on_data_and_random_values():
    model = parsed(
        """g (float[6, 32] x) => (float[?] y) {
            noise = RandomNormalLike(x)  s = Add(x, noise)  on = Greater(s, zero)  at = NonZero(on)
            places = Transpose(at)  chosen = GatherND(s, places)  y = Sin(chosen)
        }""",
        zero=np.float32(0),
    )
    sound = inspector.locate(model, ROWS, on=runtime())
    assert (sound.verdict, sound.unchecked["op"].tolist()) == ("healthy", ["RandomNormalLike"])
    assert "The values of 1 random output were NOT checked" in " ".join(repr(sound).split())
    assert sound.dump.errors()["faulty"].isna().tolist()[:2] == [True, False]
    assert places(inspector.locate(model, ROWS, on=swapping("Sin", "Cos"))) == [["Sin", "Sin_6"]]


@pytest.mark.parametrize("inside", [True, False])
def test_a_draw_inside_a_loop_does_not_excuse_the_rest_of_it(inside):
    draw = "noise = RandomNormalLike(x)"
    model = parsed(
        f"""g (float[6, 32] x) => (float[6, 32] y, float[6, 32] z) {{
            z = Tanh(x)  {"" if inside else draw}
            y = Loop(passes, true, x) <body = b (int64 i, bool on, float[6, 32] s) => (bool more, float[6, 32] t) {{
                more = Identity(on)  {draw if inside else ""}  noisy = Add(s, noise)  t = Sin(noisy)
            }}>
        }}""",
        passes=np.int64(2),
        true=np.True_,
    )
    verdicts = [inspector.locate(model, ROWS, on=target).verdict for target in (runtime(), swapping("Sin", "Cos"))]
    assert verdicts == (["inconclusive", "inconclusive"] if inside else ["healthy", "faulty"])


def test_the_part_of_a_spectrum_that_is_zero_by_symmetry_has_rounding_too():
    model = parsed(
        "g (float[2, 192] x) => (float[2, ?, 11] y) { s = STFT(x, step, window)  y = Gather<axis = 3>(s, imaginary) }",
        step=np.int64(5),
        window=np.hanning(20).astype(np.float32),
        imaginary=np.int64(1),
    )
    assert inspector.locate(model, 100 * X.reshape(2, -1), on=runtime()).verdict == "healthy"


@pytest.mark.parametrize(("offset", "verdict"), [(0, "healthy"), (3e-8, "healthy"), (1e-4, "faulty")])
def test_a_loss_that_is_less_than_the_rounding_of_one_may_be_zero(offset, verdict):
    model = parsed("g (float[3, 3] x) => (float y) { y = SoftmaxCrossEntropyLoss(x, labels) }", labels=np.arange(3))

    def target(model):
        def function(x):
            return runtime()(model)(x)[0] + np.float32(offset)

        function.backend = "onnxruntime"
        return function

    assert inspector.locate(model, 18 * np.eye(3, dtype=np.float32), on=target).verdict == verdict


def test_a_tie_on_exact_values_must_go_to_the_index_that_onnx_names():
    model, mask = (
        parsed("g (int32[6, 32] x) => (int64[6, 1] y) { y = ArgMax<axis = 1>(x) }"),
        (ROWS > 0).astype(np.int32),
    )
    last = editing(
        lambda model: model.graph.node[0].attribute.append(onnx.helper.make_attribute("select_last_index", 1))
    )
    assert [inspector.locate(model, mask, on=target).verdict for target in (runtime(), last)] == ["healthy", "faulty"]


@pytest.mark.parametrize("x", [ROWS, ROWS.round()], ids=["distinct", "tied"])
@pytest.mark.parametrize(
    ("spoil", "verdict"),
    [
        (lambda values, at: (values, at), "healthy"),
        (lambda values, at: (np.roll(values, 4, 1), np.roll(at, 4, 1)), "healthy"),
        (lambda values, at: (np.roll(values, 4, 1), at), "faulty"),
        (lambda values, at: (values * np.float32(1.01), at), "faulty"),
        (lambda values, at: (values, (at + 1) % 32), "faulty"),
    ],
    ids=["as it is", "another order", "two orders", "other values", "other indices"],
)
def test_an_order_that_onnx_leaves_open_is_judged(x, spoil, verdict):
    text = "g (float[6, 32] x) => (float[6, 9] y, int64[6, 9] at) { y, at = TopK<sorted = 0>(x, k) }"

    def target(model):
        return lambda x: spoil(*runtime()(model)(x))

    assert inspector.locate(parsed(text, k=np.array([9])), x, on=target).verdict == verdict


def test_the_layers_around_an_open_order_are_judged():
    model = parsed(
        """g (float[6, 32] x) => (float[6, 9] y) {
            s = Sin(x)  unused, at = TopK<sorted = 0>(s, k)  chosen = GatherElements<axis = 1>(x, at)  y = Tanh(chosen)
        }""",
        k=np.array([9]),
    )
    sound = inspector.locate(model, ROWS, on=runtime())
    assert (sound.verdict, len(sound.unchecked)) == ("healthy", 0)
    assert places(inspector.locate(model, ROWS, on=swapping("Tanh", "Cos"))) == [["Tanh", "Tanh_3"]]
    least = editing(lambda model: model.graph.node[1].attribute.append(onnx.helper.make_attribute("largest", 0)))
    assert set(inspector.locate(model, ROWS, on=least).findings["op"]) == {"TopK"}


def test_a_fault_in_a_node_that_reads_only_weights_is_its_own():
    model = parsed("g (float[6, 32] x) => (float[6, 32] y) { c = Sin(w)  y = Add(x, c) }", w=normal(32))
    assert places(inspector.locate(model, ROWS, on=swapping("Sin", "Cos"))) == [["Sin", "Sin_0"]]


def test_an_input_with_a_default_may_be_given():
    model = parsed("g (float[6, 32] x, float[32] w) => (float[6, 32] y) { y = Add(x, w) }", w=normal(32))
    diagnosis = inspector.locate(model, {"x": ROWS, "w": ROWS[0]}, on=runtime())
    assert (diagnosis.verdict, diagnosis.dump.outputs()[0].tolist()) == ("healthy", (ROWS + ROWS[0]).tolist())


def test_unsorted_nodes_of_an_old_opset_with_weights_among_the_inputs():
    model = parsed(
        """g (float[2, 6, 32] x, float[32, 32] w) => (float[2, 3, 32] y) {
            y = Slice<axes = [1], starts = [0], ends = [3]>(s)  s = Softmax<axis = 1>(c)
            p = MatMul(x, w)  c = Clip<min = -1.0, max = 1.0>(p)
        }""",
        opset=9,
        w=normal(32, 32),
    )
    assert inspector.locate(model, X, on=runtime()).verdict == "healthy"
    assert places(inspector.locate(model, X, on=scaling("w"))) == [["MatMul", "MatMul_2"]]


def test_an_operator_with_no_independent_reference_is_never_passed():
    model = parsed(
        "g (float[32, 32] x) => (float[32, 32] y) { s = Add(x, w)  i = com.microsoft.Inverse(s)  y = Sin(i) }",
        w=5 * np.eye(32, dtype=np.float32),
    )
    x = normal(32, 32)
    sound = inspector.locate(model, x, on=runtime())
    assert (sound.verdict, sound.unchecked["op"].tolist()) == ("inconclusive", ["com.microsoft::Inverse"])
    assert inspector.locate(model, x, on=runtime(), allowed={"Inverse": 1e-4}).verdict == "healthy"
    (finding,) = inspector.locate(model, x, on=swapping("Inverse", "Gelu")).findings.itertuples()
    assert (finding.op, "is not independent" in finding.evidence) == ("com.microsoft::Inverse", True)


def test_a_custom_operator_is_listed_and_what_follows_it_is_judged(monkeypatch):
    model = parsed("g (float[6, 32] x) => (float[6, 32] y) { e = local.Twice(x)  y = Sin(e) }")

    def target(last):
        def edit(model):
            first, second = model.graph.node
            first.op_type, first.domain, second.op_type = "Add", "", last
            first.input.append("x")

        return editing(edit)

    sound = inspector.locate(model, ROWS, on=target("Sin"))
    assert (sound.verdict, sound.unchecked["reason"].tolist()) == ("inconclusive", ["no reference for local::Twice"])
    assert places(inspector.locate(model, ROWS, on=target("Cos"))) == [["Sin", "Sin_1"]]
    monkeypatch.setitem(operators.REGISTERED, "local.Twice", None)
    inspector.extend.register_operator("local::Twice", lambda x: 2 * x)
    assert inspector.locate(model, ROWS, on=target("Sin")).verdict == "healthy"


def test_an_output_that_is_no_tensor_is_listed():
    model = parsed(
        "g (float[6, 32] x) => (seq(float[1, 32]) rows, float[6, 32] y) { rows = SplitToSequence(x) y = Sin(x) }"
    )
    diagnosis = inspector.locate(model, ROWS, on=runtime())
    assert (diagnosis.verdict, "the output rows" in repr(diagnosis)) == ("inconclusive", True)
    assert inspector.locate(model, ROWS, on=swapping("Sin", "Cos")).verdict == "faulty"


def test_every_verb_reads_a_saved_capture(path, tmp_path, command):
    old, new = tmp_path / "old", tmp_path / "new"
    inspector.capture(path, X, old, on=runtime(), taps=True)
    dump = inspector.capture(path, X, new, on=scaling("w1"), taps=True)
    assert "MatMul in layers.1.dense" in command("diagnose", new)[1]
    assert "layers.1.dense" in command("errors", new)[1]
    assert "wrong scale" in command("show", new, "/layers.1/dense/MatMul")[1]
    assert inspector.diff(old, new).first_difference["node"] == "/layers.1/dense/MatMul"
    assert command("report", new, "-o", tmp_path / "report.html")[0] == 0
    assert "/layers.1/dense/MatMul" in (tmp_path / "report.html").read_text()
    assert inspector.plot.bars(dump.errors(), "cosine").axes


@pytest.mark.parametrize("taps", [True, None])
def test_the_verbs_speak_of_nodes_and_subgraphs(path, tmp_path, command, taps):
    dump = inspector.capture(path, X, tmp_path / "new", on=scaling("w1"), taps=taps)
    verbs = ["info"], ["diagnose"], ["errors"], ["profile"], ["show", "/layers.1/dense/MatMul"]
    text = "".join(command(verb, tmp_path / "new", *rest)[1] for verb, *rest in verbs)
    assert ("MatMul in layers.1.dense (#3)" if taps else "onnxruntime subgraph of 6 layers (#0)") in text
    assert ("instr" in text, "delegate" in text) == (False, False)
    assert set(dump.errors()["kind"]) == {"subgraph"}


def test_a_repro_is_a_small_file_whose_test_tells_the_target_from_the_runtime(path, tmp_path):
    diagnosis = inspector.locate(path, X, on=scaling("w1"))
    file, *_, test = diagnosis.dump.repro(diagnosis.findings["node"][0], tmp_path / "repro")
    onnx.checker.check_model(model := onnx.load(file), full_check=True)
    assert [node.op_type for node in model.graph.node] == ["MatMul"]
    output = subprocess.run([sys.executable, "-m", "pytest", "-q", test], capture_output=True, text=True, cwd=tmp_path)
    assert "1 failed, 1 passed" in output.stdout
    assert "test_what_the_target_gave" in output.stdout


def test_the_stored_sample_opens():
    findings = inspector.load(DATA / "stored" / "capture_3_onnx").diagnose().findings
    assert findings[["node", "cause"]].values.tolist() == [["/layers.1/dense/MatMul", "wrong scale"]]

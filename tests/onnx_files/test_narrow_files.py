"""Quantized and float16 files, as ONNX Runtime's own tools make them."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper
from onnx_models import X, normal, parsed, perceptron, places, runtime, saved, scaling, swapping
from onnxruntime import quantization as tools
from onnxruntime.transformers.float16 import convert_float_to_float16

import inspector

UNSIGNED = {"weight_type": tools.QuantType.QUInt8}  # with signed weights, some CPUs saturate


class Calibration(tools.CalibrationDataReader):
    def __init__(self):
        self.runs = iter([{"x": X}])

    def get_next(self):
        return next(self.runs, None)


def static(form):
    options = {"quant_format": form, "activation_type": tools.QuantType.QUInt8, "op_types_to_quantize": ["MatMul"]}
    return lambda old, new, **more: tools.quantize_static(old, new, Calibration(), **options, **UNSIGNED, **more)


def in_float16(old, new, nodes_to_exclude=None):
    onnx.save(convert_float_to_float16(onnx.load(old), keep_io_types=True, node_block_list=nodes_to_exclude), new)


FORMS = {
    "dynamic": lambda old, new, **more: tools.quantize_dynamic(old, new, **UNSIGNED, **more),
    "QDQ": static(tools.QuantFormat.QDQ),
    "QOperator": static(tools.QuantFormat.QOperator),
    "float16": in_float16,
}


@pytest.fixture
def floating(tmp_path):
    """One weight of its middle layer is far larger than the others."""
    model, weight = perceptron(), normal(32, 32)
    weight[0, 0] = 12
    model.graph.initializer[2].CopyFrom(numpy_helper.from_array(weight, "w1"))
    return saved(model, tmp_path / "float.onnx")


def narrowed(floating, form, **options):
    FORMS[form](floating, path := floating.with_name(f"{form}{len(options)}.onnx"), **options)
    return path


def error_of(path, floating, **options):
    sessions = (onnxruntime.InferenceSession(one, **options) for one in (path, floating))
    actual, expected = (session.run(None, {"x": X})[0] for session in sessions)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("form", "op"),
    [("dynamic", "MatMulInteger"), ("QDQ", "MatMul"), ("QOperator", "QLinearMatMul"), ("float16", "MatMul")],
)
def test_each_form_is_healthy_and_a_fault_in_it_is_named_alone(floating, form, op):
    path = narrowed(floating, form)
    sound = inspector.locate(path, X, on=runtime())
    assert (sound.verdict, len(sound.unchecked)) == ("healthy", 0)
    findings = inspector.locate(path, X, on=scaling("w2" if form == "float16" else "w2_quantized", 0.9)).findings
    assert findings[["op", "module"]].values.tolist() == [[op, "layers.2.dense"]]


@pytest.mark.parametrize("form", ["dynamic", "QDQ", "QOperator"])
def test_layers_are_ranked_and_the_advice_does_what_it_predicts(floating, form, tmp_path):
    path = narrowed(floating, form)
    dump = inspector.capture(path, X, tmp_path / "capture", on=runtime(), taps=True)
    table = dump.quantization(float_model=floating)
    assert (len(table), table["layer"][0]) == (3, "layers.1.dense")
    assert table.loc[0, ["output_error", "device_error"]].tolist() == pytest.approx(
        [error_of(path, floating)] * 2, rel=0.02
    )

    (kept,) = dump.suggest_float(layers=1, float_model=floating).itertuples()
    better = narrowed(floating, form, nodes_to_exclude=["/layers.1/dense/MatMul"])
    assert (kept.layer, kept.output_error) == ("layers.1.dense", pytest.approx(error_of(better, floating), rel=0.02))
    assert "'/layers.1/dense/MatMul'," in dump.suggest_quantization(float_model=floating)["code"][0]
    against_float = dump.errors(float_model=floating).set_index("node")["rel_l2"]
    assert against_float["/layers.2/act/Tanh"] == pytest.approx(error_of(path, floating), rel=0.02)
    assert dump.quantization(float_model=floating, inputs=[X[:1, :2]])["impact"][0] != table["impact"][0]


def test_an_excluded_convolution_is_as_predicted_if_the_session_does_not_quantize_it_again(tmp_path):
    weights = {f"w{index}": normal(32, 32, 1, seed=index) for index in range(3)}
    weights["w1"][0, 0] = 12
    text = """g (float[2, 6, 32] x) => (float[2, 32, 6] y) {
        t = Transpose<perm = [0, 2, 1]>(x)  [first] a = Conv(t, w0)  [second] b = Conv(a, w1)  [third] y = Conv(b, w2)
    }"""
    floating, whole, better = saved(parsed(text, **weights), tmp_path / "f.onnx"), tmp_path / "q", tmp_path / "b"
    for path, excluded in ((whole, []), (better, ["second"])):
        options = {"activation_type": tools.QuantType.QUInt8, "nodes_to_exclude": excluded}
        tools.quantize_static(floating, path, Calibration(), **options, **UNSIGNED)
    dump = inspector.capture(whole, X, tmp_path / "capture", on=runtime())
    (kept,) = dump.suggest_float(layers=1, float_model=floating).itertuples()
    real = error_of(better, floating, disabled_optimizers=["WeightBiasQuantization"])
    assert kept.output_error == pytest.approx(real, rel=0.02)
    exec(dump.suggest_quantization(float_model=floating)["code"][0], options := {})
    assert options["disabled_optimizers"] == ["WeightBiasQuantization"]


def test_the_command_and_the_report_rank_a_float16_file(floating, tmp_path, command):
    inspector.capture(narrowed(floating, "float16"), X, folder := tmp_path / "capture", on=runtime())
    assert "6 layers, by the output error" in command("quantization", folder, "--float-model", floating)[1]
    assert "No layer overflows float16" in command("quantization", folder)[1]
    assert command("report", folder, "--float-model", floating, "-o", page := tmp_path / "report.html")[0] == 0
    assert "whole layer" in page.read_text()


def test_an_overflow_that_the_cpu_provider_avoids_is_no_fault_of_it(tmp_path):
    text = """g (float[2, 6, 32] x) => (float[2, 6, 32] y) {
        squares = Mul(x, x)  mean = ReduceMean<axes = [-1]>(squares)  size = Sqrt(mean)  y = Div(x, size)
    }"""
    floating, x = saved(parsed(text), tmp_path / "float.onnx"), 100 * X
    x[0, 0, 0] = 800
    diagnosis = inspector.locate(path := narrowed(floating, "float16"), x, on=runtime())
    assert (diagnosis.verdict, diagnosis.dump.headroom()["headroom"][0] < 1) == ("healthy", True)
    assert inspector.locate(path, x, on=swapping("Sqrt", "Log")).findings["op"].tolist() == ["Sqrt"]
    with pytest.warns(inspector.InspectorWarning, match="loses much less than the file says"):
        diagnosis.dump.quantization(float_model=floating)


def test_scores_that_a_mask_swamps_in_float16_are_read_unrounded(tmp_path):
    text = "g (float[2, 6, 32] x) => (float[2, 6, 32] y) { s = Sin(x)  m = Add(s, mask)  y = Softmax(m) }"
    floating = saved(parsed(text, mask=np.float32([[0]] * 5 + [[-1e4]])), tmp_path / "float.onnx")
    assert inspector.locate(narrowed(floating, "float16"), X, on=runtime()).verdict == "healthy"


def test_taps_on_int8_leave_the_runtime_its_integer_kernels(tmp_path):
    text = """g (float[2, 6, 32] x) => (float[2, 6, 32] y) {
        a = MatMul(x, u)  b = Sigmoid(a)  c = MatMul(b, v)  d = Softmax(c)  y = MatMul(d, u)
    }"""
    floating, kernels = saved(parsed(text, u=normal(32, 32), v=normal(32, 32, seed=2)), tmp_path / "float.onnx"), []
    tools.quantize_static(floating, path := tmp_path / "int8.onnx", Calibration(), reduce_range=True)

    def counting(model):
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "optimized.onnx"), 3
        function = inspector.targets.onnxruntime(sess_options=options)(model)
        kernels.append(
            sum(node.op_type == "QLinearMatMul" for node in onnx.load(tmp_path / "optimized.onnx").graph.node)
        )
        return function

    diagnosis = inspector.locate(path, X, on=counting)
    assert (diagnosis.verdict, len(diagnosis.dump.errors()) >= 5, kernels[:2]) == ("healthy", True, [3, 3])


def test_a_gemm_is_excluded_under_the_name_that_the_quantizer_gives_it(tmp_path):
    text = "g (float[12, 32] x) => (float[12, 32] y) { [dense] y = Gemm<transB = 1>(x, w, b) }"
    floating = saved(parsed(text, w=normal(32, 32), b=normal(32)), tmp_path / "float.onnx")
    dump = inspector.capture(narrowed(floating, "dynamic"), X.reshape(12, 32), tmp_path / "capture", on=runtime())
    exec(dump.suggest_quantization(float_model=floating)["code"][0], options := {})
    kept = onnx.load(narrowed(floating, "dynamic", nodes_to_exclude=options["nodes_to_exclude"]))
    assert "MatMulInteger" not in [node.op_type for node in kept.graph.node]


def test_the_float_file_must_be_given_and_fit(floating, tmp_path):
    dump = inspector.capture(narrowed(floating, "dynamic"), X, tmp_path / "capture", on=runtime())
    with pytest.raises(inspector.InspectorError, match=r"give that \.onnx file with float_model="):
        dump.quantization()
    with pytest.raises(inspector.InspectorError, match="other inputs or outputs"):
        dump.quantization(float_model=perceptron(layers=2))
    with pytest.raises(inspector.InspectorError, match="is quantized itself"):
        dump.quantization(float_model=narrowed(floating, "QDQ"))
    other = onnx.load(floating)
    other.graph.initializer[1].CopyFrom(numpy_helper.from_array(normal(32, seed=99), "b0"))
    with pytest.warns(inspector.InspectorWarning, match="another checkpoint, since the two files differ in b0"):
        dump.quantization(float_model=other)


def test_a_quantizer_that_the_runtime_moves_before_a_reshape_is_no_fault():
    model = parsed(
        """g (float[2, 6, 32] x) => (float[32, 12] y) {
            s = Sin(x)  r = Reshape(s, shape)  t = Transpose(r)
            q = QuantizeLinear(t, scale, zero)  d = DequantizeLinear(q, scale, zero)  y = Cos(d)
        }""",
        shape=np.array([12, 32]),
        scale=np.float32(0.01),
        zero=np.uint8(128),
    )
    assert inspector.locate(model, X, on=runtime()).verdict == "healthy"


def test_products_that_saturate_in_pairs_are_explained():
    generator = np.random.default_rng(0)
    x, weight = generator.integers(0, 256, (8, 32), np.uint8), generator.integers(-127, 128, (32, 16), np.int8)
    model = parsed("g (uint8[8, 32] x) => (int32[8, 16] y) { y = MatMulInteger(x, w) }", w=weight)

    def saturating(x):
        products = x.astype(np.int32)[:, :, None] * weight
        return products.reshape(8, 16, 2, 16).sum(2).clip(-(2**15), 2**15 - 1).sum(1, np.int32)

    findings = inspector.locate(model, x, on=lambda model: saturating).findings
    assert (findings["cause"].tolist(), "reduce_range" in findings["remedy"][0]) == (["int8 saturation"], True)


@pytest.mark.parametrize("accuracy_level", [0, 4])
def test_four_bit_weights(accuracy_level):
    packed = np.random.default_rng(0).integers(0, 256, (16, 1, 16), np.uint8)
    model = parsed(
        f"""g (float[2, 6, 32] x) => (float[2, 6, 16] y) {{
            p = com.microsoft.MatMulNBits<K = 32, N = 16, bits = 4, block_size = 32, accuracy_level = {accuracy_level}>
                (x, w, scales, zeros)
            y = Sin(p)
        }}""",
        w=packed,
        scales=np.abs(normal(16)),
        zeros=packed[:, 0, 0] % 16,
    )
    assert inspector.locate(model, X, on=runtime()).verdict == "healthy"
    assert places(inspector.locate(model, X, on=scaling("scales", 0.9))) == [
        ["com.microsoft::MatMulNBits", "MatMulNBits_0"]
    ]


def test_weights_of_a_type_that_torch_lacks(tmp_path):
    model = parsed(
        "g (float[2, 6, 32] x) => (float[2, 6, 32] y) { d = DequantizeLinear(w, scale)  y = MatMul(x, d) }",
        opset=21,
        scale=np.float32(0.1),
    )
    model.graph.initializer.append(
        onnx.helper.make_tensor("w", onnx.TensorProto.INT4, [32, 32], np.arange(1024) % 15 - 7)
    )
    assert inspector.capture(model, X, tmp_path, on=runtime(), taps=True).diagnose().verdict == "healthy"
    assert places(inspector.locate(model, X, on=scaling("scale", 0.9))) == [["MatMul", "MatMul_1"]]


@pytest.mark.parametrize("form", ["dynamic", "QDQ", "QOperator"])
def test_a_repaired_file_has_its_worst_layer_in_float(floating, form, tmp_path):
    path = narrowed(floating, form)
    goal = 0.6 * error_of(path, floating)
    repaired = inspector.repair(path, X, on=runtime(), float_model=floating, goal=goal)
    assert repaired.verdict == "repaired"
    repaired.save(new := tmp_path / "repaired.onnx")
    onnx.checker.check_model(new, full_check=True)
    assert error_of(new, floating) == pytest.approx(repaired.trials["error"].iloc[-1], rel=1e-3)
    assert error_of(new, floating) <= goal
    assert [one.name for one in onnx.load(new).graph.initializer if one.name.startswith("float/w")] == ["float/w1"]
    exec(repaired.code, scope := {"model": onnx.load(path), "float_model": onnx.load(floating)})
    assert scope["model"] == onnx.load(new)
    with pytest.raises(inspector.InspectorError, match="one of the files being read"):
        repaired.save(floating)


@pytest.mark.parametrize("form", FORMS)
def test_with_every_layer_in_float_a_file_is_exact_again(floating, form):
    repaired = inspector.repair(narrowed(floating, form), X, on=runtime(), float_model=floating, goal=1e-6)
    assert repaired.verdict == "repaired"
    expected = onnxruntime.InferenceSession(floating).run(None, {"x": X})
    np.testing.assert_allclose(repaired.build()(x=X), expected, atol=1e-5)


def test_a_float16_file_gets_headroom(floating):
    path = narrowed(floating, "float16")
    large = X * np.float32(40_000 / np.abs(X).max() / 12)
    assert inspector.repair(path, X, on=runtime(), float_model=floating).verdict == "nothing to repair"
    repaired = inspector.repair(path, 12 * large, on=runtime(), float_model=floating)
    assert repaired.verdict == "repaired"
    assert "headroom" in repaired.trials["result"][0] or repaired.trials["error"][0] > 1


def test_a_narrow_file_alone_is_said_to_be_its_own_reference(floating):
    assert "give that as float_model=" in inspector.repair(narrowed(floating, "QDQ"), X, on=runtime()).notes[0]


def test_the_command_repairs_a_file(floating, command, tmp_path):
    path, new = narrowed(floating, "dynamic"), tmp_path / "repaired.onnx"
    np.savez(inputs := tmp_path / "inputs.npz", x=X)
    goal = 0.6 * error_of(path, floating)
    arguments = "repair", path, "--on", "onnxruntime", "--inputs", inputs, "--float-model", floating
    status, out, _ = command(*arguments, "--goal", goal, "-o", new)
    assert (status, out.split(":")[0]) == (0, "REPAIRED")
    assert error_of(new, floating) <= goal
    assert command(*arguments, "--goal", goal, "--budget", 0)[0] == 1


def test_two_files_are_ranked_by_the_users_metric(floating, tmp_path):
    def doubled(outputs, reference, inputs):
        assert inputs["x"].shape == X.shape
        return 2 * (outputs[0] - reference[0]).norm() / reference[0].norm()

    dump = inspector.capture(narrowed(floating, "dynamic"), X, tmp_path / "capture", on=runtime())
    plain, own = (dump.quantization(float_model=floating, metric=metric) for metric in (None, doubled))
    assert own["impact"].tolist() == pytest.approx((2 * plain["impact"]).tolist(), rel=1e-4)

"""The chain from a model to its output, on real captures of reported kinds of bug. Eager torch is their witness."""

import json
import re
import shutil
from xml.etree import ElementTree

import pytest
import score_field
import torch
from cases import BUGS, CORPUS, FIELD, edit_nodes, load, load_without_inputs
from planting import overwrite

import inspector
from inspector.dump import session_of
from inspector.runtimes.executorch.etdump.runs import run_outputs

pytestmark = pytest.mark.filterwarnings("ignore:.* salvaged, since", "ignore:.* had another")

TRUTHS = {
    path.parent: json.loads(path.read_text()) for root in (FIELD, BUGS) for path in sorted(root.glob("*/truth.json"))
}
TRUTHS = {folder: truth for folder, truth in TRUTHS.items() if "stages" in truth or folder.parent == BUGS}
# Without the program, these look just like a faulty kernel.
NEED_THE_PROGRAM = ("late_argument", "late_constant", "late_wrong_fold")
# Without it, these cannot be told from another model's record. test_late_layouts.py has what is said then.
NEED_THE_PROGRAM += ("pass_in_two_steps", "late_scrambled_constant_of_a_cube", "sound_late_added_permutes_xnnpack")
NEED_THE_PROGRAM += ("sound_late_removed_permutes", "sound_late_removed_permutes_of_a_cube")


def findings_of(name, root=BUGS, **options):
    return inspector.load(root / name, **options).diagnose().findings


@pytest.mark.parametrize("folder", TRUTHS, ids=lambda folder: folder.name)
def test_the_first_finding_has_the_true_stage_and_no_sound_kernel_is_blamed(folder):
    score_field.check_verdict(folder, TRUTHS[folder])


@pytest.mark.parametrize(
    "folder",
    [folder for folder in TRUTHS if (folder / "model.pte").exists() and folder.name not in NEED_THE_PROGRAM],
    ids=lambda folder: folder.name,
)
def test_the_record_alone_is_enough(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy", ignore=shutil.ignore_patterns("*.pte"))
    score_field.check_verdict(copy, TRUTHS[folder])


@pytest.mark.parametrize(
    ("root", "name", "cause", "evidence"),
    [
        (FIELD, "input_layout", "layout", "is channels-last, as given, and the method read its bytes as contiguous"),
        (FIELD, "input_breaks_constraint", "size constraint", "is 22, and the export assumed a multiple of 4"),
        (FIELD, "input_over_bound", "size over bound", "is 12, over the exported bound of 8. The run never began"),
        (FIELD, "transposed_input", "strides", "has the shape [4, 6] and the strides [1, 4]"),
        (BUGS, "input_sliced", "strides", "has the shape [3, 8] and the strides [16, 2]"),
        (BUGS, "input_swapped", "argument order", "arguments_0 and arguments_1 are swapped"),
        (BUGS, "input_transposed", "layout", "last two dimensions transposed"),
        (BUGS, "input_0_to_255", "normalisation", "the given one times 255"),
        (BUGS, "input_not_normalised_xnnpack", "normalisation", "by channel"),
        (BUGS, "input_bgr_xnnpack", "channel order", "three channels reversed"),
        (FIELD, "scalar_cast_to_float16", "decomposition", "_to_dim_order_copy, which gives inf"),
        (FIELD, "pass_scrambles_constant", "transform pass", "differs by 0.94"),
        (BUGS, "late_dropped_operator", "dropped operator", "no instruction runs it"),
        (BUGS, "references_differ", "stored outputs", "stored test case 0"),
        (FIELD, "float16_overflow", "overflow", "2 of its 64 elements are over float16's largest"),
        (BUGS, "square_underflows", "underflow", "too small for float16"),
        (FIELD, "token_out_of_range", "index out of range", "float32[10, 4]"),
        (FIELD, "kernel_refuses_dim_order", "dim order", "float32[2, 4, 6, 5], channels-last"),
        (FIELD, "missing_kernel", "missing kernel", "no kernel for aten.median.dim"),
        (FIELD, "overwritten_before_read", "overwritten", "aten_exp_default (instruction 9)"),
    ],
)
def test_a_finding_gives_its_reason(root, name, cause, evidence):
    first = findings_of(name, root).iloc[0]
    assert first["cause"] == cause
    assert evidence in first["evidence"]
    assert first["remedy"]


def test_the_culprits_are_the_findings_of_the_kernels():
    diagnosis, shared = load("fault_masked").diagnose(), ["run", "instruction", "node", "module", "source", "cause"]
    assert set(diagnosis.findings["stage"]) == {"kernel"}
    assert diagnosis.findings[shared].values.tolist() == diagnosis.culprits[shared].values.tolist()
    assert list(load("cnn").diagnose().findings.columns) == list(diagnosis.findings.columns)


def test_returned_tensors_that_are_zeroed_are_a_memory_finding(copy_of):
    recording = session_of(folder := copy_of("cnn")).recording
    (ref,) = run_outputs(recording.dump, recording.rows[1])
    overwrite(folder, ref, torch.zeros(ref.shape))
    (finding,) = inspector.load(folder).diagnose().findings.itertuples()
    assert (finding.stage, finding.run, finding.node) == ("memory", 1, "aten__softmax_default")
    assert finding.evidence.endswith("They are now 0")


def test_a_size_is_checked_even_where_the_inputs_are_not_given(tmp_path):
    folder = shutil.copytree(
        FIELD / "input_breaks_constraint", tmp_path / "copy", ignore=shutil.ignore_patterns("*.pt")
    )
    assert inspector.load(folder).diagnose().findings["cause"].tolist() == ["size constraint"]


def test_more_inputs_than_runs_for_no_reason_are_refused():
    inputs = torch.load(CORPUS / "cnn" / "inputs.pt")
    with pytest.raises(inspector.InspectorError, match="lists the inputs of 4 runs, and the dump has 3"):
        load("cnn", inputs=[*inputs, inputs[0]]).diagnose()


def test_a_call_that_was_refused_for_its_strides_does_not_shift_the_later_inputs():
    assert findings_of("input_sliced")[["stage", "run"]].values.tolist() == [["input", 1]]


def test_without_its_inputs_a_method_that_never_ran_is_not_put_down_to_a_kernel(tmp_path):
    folder = shutil.copytree(FIELD / "transposed_input", tmp_path / "copy", ignore=shutil.ignore_patterns("*.pt"))
    (finding,) = inspector.load(folder).diagnose().findings.itertuples()
    assert finding.cause == "never ran"
    assert "does not show whether the load failed, the call was refused for its inputs" in finding.evidence


def test_given_strides_that_the_application_converted_are_no_finding():
    inputs = [(x.mT.contiguous().mT,) for (x,) in torch.load(CORPUS / "cnn" / "inputs.pt")]
    assert load("cnn", inputs=inputs).diagnose().verdict == "healthy"


def test_a_given_layout_that_the_application_converted_is_no_finding():
    inputs = [(x.contiguous(memory_format=torch.channels_last),) for (x,) in torch.load(CORPUS / "cnn" / "inputs.pt")]
    assert load("cnn", inputs=inputs).diagnose().verdict == "healthy"


class TestHealthyNeedsEveryLink:
    @pytest.fixture
    def vendor(self, copy_of):
        edit_nodes(
            folder := copy_of("cnn"), lambda nodes: nodes["aten_relu_default"].update(target="vendor.relu.default")
        )
        return folder

    def test_an_unchecked_operator_on_the_way(self, vendor, command):
        status, text, _ = command("diagnose", vendor)
        assert (status, text.partition(":")[0]) == (2, "INCONCLUSIVE")
        assert "register_operator" in text

    @pytest.mark.parametrize(("allowed", "verdict"), [({"vendor.relu": 1}, "healthy"), (1, "inconclusive")])
    def test_unless_it_is_allowed_by_name(self, vendor, allowed, verdict):
        assert inspector.load(vendor).diagnose(allowed=allowed).verdict == verdict

    def test_unknown_inputs(self):
        assert load_without_inputs("many_inputs").diagnose().verdict == "inconclusive"

    def test_it_says_how_large_a_fault_could_hide_and_where(self):
        errors, text = load("cnn_int8_xnnpack").errors(), " ".join(repr(load("cnn_int8_xnnpack").diagnose()).split())
        widest = errors.loc[errors["allowed"].idxmax()]
        size, instruction = re.search(r"allowed is a relative error of (\S+), at .*instruction (\d+)", text).groups()
        assert (float(size), int(instruction)) == (pytest.approx(widest["allowed"], rel=0.3), widest["instruction"])

    def test_a_nan_of_the_models_own_is_not_headlined_as_healthy(self):
        diagnosis = load("nan").diagnose()
        assert diagnosis.verdict == "healthy"
        assert "healthy" not in (repr(diagnosis) + diagnosis._repr_html_().partition("</style>")[2]).lower()


def test_the_files_for_ci_and_the_report_show_findings_and_notes(command, tmp_path):
    junit, summary, page = (tmp_path / name for name in ("junit.xml", "summary.md", "page.html"))
    status, table, _ = command(
        *(
            "diagnose",
            FIELD / "float16_overflow",
            "--junit",
            junit,
            "--summary",
            summary,
            "--findings",
            "--format",
            "json",
        )
    )
    assert (status, [row["stage"] for row in json.loads(table)]) == (1, ["precision"])
    cases = {case.get("name"): case[0].get("message") for case in ElementTree.parse(junit).iter("testcase")}
    assert "in float32" in cases["precision, at mul in (model) (instruction 2)"]
    assert "salvaged" in cases["note 1"]
    assert "overflow: 2 of its 64" in summary.read_text()
    for folder in (FIELD / "missing_kernel", BUGS / "index_out_of_range_no_buffer"):
        command("report", folder, "-o", page)
        assert "1. failure, at" in page.read_text(encoding="utf-8")


class TestAgainstFloat:
    def test_the_float_model_of_a_float16_one_is_float32(self):
        dump = inspector.load(FIELD / "float16_overflow")
        assert dump.output_errors()["rel_l2"][0] < 1e-2
        assert dump.output_errors(reference="float")["rel_l2"][0] == pytest.approx(1.06, abs=0.01)
        assert dump.errors(reference="float")["rel_l2"].iloc[-1] == pytest.approx(1.06, abs=0.01)

    def test_with_the_users_weights(self):
        dump = inspector.load(FIELD / "float16_overflow")
        weights = {"last.weight": torch.zeros(8, 32), "last.bias": torch.ones(8)}
        expected = (dump.outputs()[0].float() - 1).norm() / torch.ones(2, 8).norm()
        assert dump.output_errors(float_model=weights)["rel_l2"][0] == pytest.approx(expected.item(), rel=1e-5)

    def test_an_error_that_borrowed_a_devices_value_is_marked(self, copy_of):
        folder = copy_of("cnn_int8")
        edit_nodes(folder, lambda nodes: nodes["aten_relu_default"].update(target="vendor.relu.default"))
        dump = inspector.load(folder)
        with pytest.warns(inspector.InspectorWarning, match="borrowed the device's result of vendor.relu"):
            statuses = dump.errors(reference="float")["status"]
        assert (statuses.iloc[0], statuses.iloc[-1][:11]) == ("compared", "understated")
        assert dump.output_errors(reference="float")["status"][0].startswith("understated")

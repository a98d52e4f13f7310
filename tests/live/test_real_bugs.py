"""Real bugs of compilers and runtimes get their layer, their step and their cause, and a script that fails."""

import doctest
import re
import subprocess
import sys

import pytest
from documents import blocks
from real_bugs import CASES, CAUSES, STEPS

import inspector

PASSES = {
    "compile_softmax_axis": "inductor: pattern_matcher",
    "onnx_dropped_epsilon": "exporter optimizer: add_0_rule",
    "onnx_norm_fusion_keepdims": "runtime optimizer: ",
}
EVIDENCE = {
    "compile_softmax_axis": "it equals softmax with dim=3, not dim=-2",
    "xnnpack_softmax_after_conv": "it equals softmax with dim=1, not dim=-1",
    "xnnpack_addmm_beta": "it equals addmm with beta=1, not beta=0.25",
    "onnx_dropped_epsilon": "it equals the result with add skipped",
    "int8_shared_conv_load": "Failed to create convolution node",
}
# A script takes as long as a search, so there is one for each runtime and each form of script.
WITH_SCRIPTS = (
    "compile_reversed_snapshot",
    "compile_transposed_argmax",
    "half_rms_overflow",
    "int8_shared_conv_load",
    "onnx_dropped_epsilon",
    "xnnpack_softmax_after_conv",
)
SLOW = ("int8_shared_conv_load", "onnx_norm_fusion_keepdims", "xnnpack_addmm_beta", "xnnpack_softmax_after_conv")
NAMES = [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in sorted(STEPS.keys() | CAUSES.keys())]


@pytest.mark.parametrize("name", NAMES)
def test_a_real_bug_is_explained(name, tmp_path):
    case = CASES[name]()
    diagnosis = inspector.locate(case["model"], case["inputs"], on=case["target"])
    finding = diagnosis.findings.iloc[0]
    assert case["module"] in repr(diagnosis)
    assert finding["step"].startswith(PASSES.get(name) or STEPS.get(name, ""))
    assert finding["cause"] in CAUSES.get(name, finding["cause"]).split("|")
    assert EVIDENCE.get(name, "") in finding["evidence"]
    assert not (finding["step"] and finding["remedy"].startswith("check that the target reads"))
    if name in WITH_SCRIPTS:
        script, _ = diagnosis.dump.repro(finding["node"], tmp_path)
        assert not re.search("inspector|real_bugs", script.read_text())
        assert "'torch': '2." in script.read_text()


def test_a_script_passes_where_the_runtime_is_right(tmp_path):
    case = CASES["onnx_pool_divisor"]()
    script, _ = inspector.locate(case["model"], case["inputs"], on=case["target"]).dump.repro("pool", tmp_path)
    script.write_text(script.read_text().replace("False, True, 3)", "False, True, 4)"))  # the divisor that ONNX uses
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert (done.returncode, done.stdout.strip()) == (0, "The runtime agrees with the reference.")


def test_the_readmes_bug_is_found_explained_and_repaired(tmp_path):
    (example,), (shown,) = blocks("README.md", "python"), blocks("README.md", "text")
    (script := tmp_path / "example.py").write_text(example)
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    assert doctest.OutputChecker().check_output(shown, done.stdout, doctest.ELLIPSIS), done.stdout
    assert "torchvision" not in done.stderr

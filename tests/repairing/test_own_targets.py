"""A target of the user's own has no switches, so only the program can be changed."""

import onnx
import torch
from onnx_models import X as ARRAY
from onnx_models import parsed, swapping
from torch import nn

import inspector

torch.manual_seed(0)
MODEL, X = nn.Sequential(nn.Linear(8, 8), nn.SiLU(), nn.Linear(8, 8)).eval().requires_grad_(False), torch.randn(4, 8)


def confusing(operator, other):
    def target(program):
        module = program.module()
        for node in module.graph.find_nodes(op="call_function", target=operator):
            node.target = other
        module.recompile()
        return module

    return target


def test_an_operator_with_a_wrong_kernel_is_decomposed():
    target = confusing(torch.ops.aten.silu.default, torch.ops.aten.gelu.default)
    repaired = inspector.repair(MODEL, X, on=target)
    assert (repaired.verdict, repaired.trials["change"].tolist()) == ("repaired", ["none", "silu decomposed"])
    exec(repaired.code, scope := {"program": torch.export.export(MODEL, (X,))})
    torch.testing.assert_close(target(scope["program"])(X), MODEL(X))
    torch.testing.assert_close(repaired.build()(X), MODEL(X))


def test_an_operator_that_the_target_lacks_is_decomposed():
    def lacking(x):
        raise NotImplementedError("this backend has no kernel for silu")

    repaired = inspector.repair(MODEL, X, on=confusing(torch.ops.aten.silu.default, lacking))
    assert repaired.verdict == "repaired"
    assert "no kernel for silu" in repaired.trials["result"][0]
    torch.testing.assert_close(repaired.build()(X), MODEL(X))


def test_a_small_fault_that_nothing_cures_is_not_repaired():
    def scaling(program):
        program.state_dict["2.weight"].mul_(1.001)
        return program.module()

    repaired = inspector.repair(MODEL, X, on=scaling)
    assert (repaired.verdict, repaired.code) == ("not repaired", "")
    assert repaired.notes[1].startswith("A fault remains in 2 (linear)")
    assert inspector.repair(MODEL, X, on=scaling, goal=0.01).verdict == "nothing to repair"


def test_a_sound_target_has_nothing_to_repair():
    repaired = inspector.repair(MODEL, X, on=lambda program: program.module())
    assert repaired.verdict == "nothing to repair"
    assert repaired.trials["bytes"].isna().all()


def test_an_onnx_operator_with_a_wrong_kernel_is_written_out(tmp_path):
    model = parsed("g (float[2, 6, 32] x) => (float[2, 6, 32] y) { [act] h = HardSwish(x)  y = Neg(h) }")
    repaired = inspector.repair(model, ARRAY, on=swapping("HardSwish", "Relu"))
    assert repaired.verdict == "repaired"
    repaired.save(path := tmp_path / "repaired.onnx")
    (output,) = swapping("HardSwish", "Relu")(onnx.load(path))(ARRAY)
    torch.testing.assert_close(torch.as_tensor(output), -nn.functional.hardswish(torch.as_tensor(ARRAY)))

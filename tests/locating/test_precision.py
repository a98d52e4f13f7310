"""A target's precision is stated or measured. What rests on a guess, or on a bound that nothing exceeds, is no pass."""

import copy

import pytest
import torch
from narrow_targets import in_bfloat16, summing_in_float16
from torch import nn

import inspector
from inspector.locating.step import _has_a_stray_element
from inspector.targets import eager


def perceptron(layers=4):
    torch.manual_seed(0)
    model = nn.Sequential(*(one for _ in range(layers) for one in (nn.Linear(32, 32), nn.GELU())))
    return model.eval(), torch.randn(32, 32)


def plain(program):
    return program.module()


def named(backend, target):
    def prepare(program):
        module = target(program)

        def run(*inputs):
            return module(*inputs)

        run.backend = backend
        return run

    return prepare


def scaling(factor, target, key=None):
    """With a `key`, it takes no other model."""

    def prepare(program):
        for name in [key] if key else [name for name in program.state_dict if name.endswith("weight")]:
            program.state_dict[name].data.mul_(factor)
        return target(program)

    return prepare


def modules(diagnosis):
    return diagnosis.findings["module"].tolist()


@pytest.mark.parametrize("target", [plain, named("OpenvinoBackend", plain)])
def test_a_small_error_in_every_layer_is_not_taken_for_a_narrow_type(target):
    diagnosis = inspector.locate(*perceptron(), on=scaling(1.0005, target))
    assert modules(diagnosis) == ["0", "2", "4", "6"]
    assert set(diagnosis.findings["cause"]) == {"wrong scale"}


def test_a_target_that_takes_only_the_users_model_is_known_by_its_other_layers():
    assert modules(inspector.locate(*perceptron(), on=scaling(1.0005, plain, "2.weight"))) == ["2"]


def test_another_gelu_and_results_that_change_are_faults():
    def tanh_gelu(program):
        for node in program.graph.nodes:
            if "gelu" in str(node.target):
                node.kwargs = {"approximate": "tanh"}
        program.graph_module.recompile()
        return program.module()

    def noisy(program):
        return lambda *inputs: [y * (1 + 1e-3 * torch.randn_like(y)) for y in program.module()(*inputs)]

    assert modules(inspector.locate(*perceptron(), on=tanh_gelu))[:2] == ["1", "3"]
    assert inspector.locate(*perceptron(), on=noisy).verdict == "faulty"


@pytest.mark.parametrize("truncates", [False, True])
def test_a_narrow_target_is_measured_and_its_saved_capture_remembers(tmp_path, truncates):
    diagnosis = inspector.locate(*perceptron(), on=in_bfloat16(truncates), folder=tmp_path)
    assert diagnosis.verdict == "healthy"
    assert "A test program shows that the target computes in bfloat16" in diagnosis.notes[0]
    assert inspector.load(max(tmp_path.iterdir())).diagnose().verdict == "healthy"
    assert modules(inspector.locate(*perceptron(), on=scaling(1.05, in_bfloat16(truncates)))) == ["0", "2", "4", "6"]


def test_a_backend_that_is_documented_to_round_may_be_measured_to_truncate():
    assert (
        inspector.locate(*perceptron(), on=named("OpenvinoBackend", in_bfloat16(truncates=True))).verdict == "healthy"
    )


def test_a_narrow_target_that_cannot_be_measured_is_inconclusive_until_its_precision_is_stated():
    target = scaling(1, in_bfloat16(truncates=False), "2.weight")
    diagnosis = inspector.locate(*perceptron(), on=target)
    assert diagnosis.verdict == "inconclusive"
    assert "precision=" in repr(diagnosis)
    assert inspector.locate(*perceptron(), on=target, precision="bfloat16").verdict == "healthy"


def test_a_capture_alone_measures_nothing(tmp_path):
    dump = inspector.capture(*perceptron(), tmp_path, on=in_bfloat16(truncates=False), taps=True)
    verdicts = [dump.diagnose(precision=name).verdict for name in (None, "bfloat16", "float32")]
    assert verdicts == ["inconclusive", "healthy", "faulty"]


def test_a_float16_target_is_allowed_narrow_sums_only_if_it_has_them():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(1024, 32, bias=False)).half(), torch.randn(8, 1024).half()

    def with_noise(program):
        for weight in program.state_dict.values():
            if weight.shape == (32, 1024) and weight.abs().max() < 0.5:
                weight.data.mul_(1 + 5e-3 * torch.randn(32, 1024))
        return program.module()

    targets = [named("XnnpackBackend", one) for one in (summing_in_float16, with_noise)]
    assert [inspector.locate(model, x, on=target).verdict for target in targets] == ["healthy", "faulty"]


def test_a_gross_fault_and_a_sound_target_cost_no_test_program():
    programs = []

    def counting(program):
        programs.append(program)
        return program.module()

    inspector.locate(*perceptron(), on=counting)
    assert len(programs) == 1
    inspector.locate(*perceptron(), on=scaling(-1, counting))
    assert len(programs) == 3


@pytest.mark.parametrize(
    ("target", "programs"),
    [(scaling(1 + 1e-6, plain, "6.weight"), 1), (scaling(1.025, plain, "2.weight"), 3), (scaling(1.1, plain), 3)],
)
def test_rounding_costs_no_taps_and_a_small_fault_costs_a_test_program(target, programs):
    given = []
    inspector.locate(*perceptron(), on=named("OpenvinoBackend", lambda one: given.append(one) or target(one)))
    assert len(given) == programs


@pytest.mark.parametrize(("error", "is_stray"), [(5e-4, False), (5e-3, True)])
def test_an_element_that_is_off_by_over_a_thousandth_is_looked_into(error, is_stray):
    assert _has_a_stray_element(torch.tensor([1, 1 + error]), torch.ones(2)) == is_stray


def test_a_float32_output_that_is_within_a_deep_bound_is_still_tapped():
    model, x = perceptron(layers=30)
    assert modules(inspector.locate(model, x, on=scaling(1 + 1e-5, eager(), "58.bias"))) == ["58"]


class Sine(nn.Module):
    def forward(self, x):
        return (30 * x).sin()


def test_taps_settle_what_a_chaotic_model_leaves_open(tmp_path):
    class InFloat64(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if "sin" in str(function):
                return function(args[0].double()).float().nextafter(torch.tensor(2.0))
            return function(*args, **kwargs or {})

    def target(program):
        module = program.module()

        def run(x):
            with InFloat64():
                return module(x)

        return run

    torch.manual_seed(0)
    model, x, target = nn.Sequential(*(Sine() for _ in range(8))), torch.randn(256), named("XnnpackBackend", target)
    untapped = inspector.capture(model, x, tmp_path, on=target).diagnose()
    assert untapped.verdict == "inconclusive"
    assert "inspector.locate(model, inputs, on=inspector.targets.executorch(" in " ".join(repr(untapped).split())
    assert inspector.locate(model, x, on=target).verdict == "healthy"


def test_sound_layers_do_not_vouch_for_a_chaotic_run_that_taps_change(tmp_path):
    def target(program):
        nudge = 1e-7 * (len(program.graph_signature.user_outputs) == 1)
        return lambda x: program.module()(x * (1 + nudge))

    torch.manual_seed(0)
    model, x = nn.Sequential(*(Sine() for _ in range(8))), torch.randn(256)
    diagnosis = inspector.locate(model, x, on=named("XnnpackBackend", target), folder=tmp_path)
    assert (diagnosis.verdict, diagnosis.dump.errors()["faulty"].tolist()) == ("inconclusive", [False] * 16)
    assert "the outputs without taps" in diagnosis.unchecked["reason"].item()
    assert inspector.load(tmp_path / "2-15-taps").diagnose().verdict == "inconclusive"


def test_an_overflow_that_the_models_own_clamp_hides_is_found():
    class Guarded(nn.Module):
        def __init__(self):
            super().__init__()
            self.up = nn.Linear(16, 16)
            self.up.weight.data *= 1000

        def forward(self, x):
            most = torch.finfo(x.dtype).max - 1000
            return self.up(x).clamp(-most, most)

    torch.manual_seed(0)
    model, x = Guarded().half(), torch.randn(8, 16).half()
    assert inspector.locate(model, x, on=eager()).verdict == "healthy"
    assert inspector.locate(model, x * 200, on=eager()).findings[["module", "cause"]].values.tolist() == [
        ["up", "overflow"]
    ]


def test_an_underflow_in_a_small_head_is_found_beside_a_large_one():
    class Heads(nn.Module):
        def forward(self, x):
            return torch.cat([x * 2000, x * 1e-9 * 1e4 * 1e4 * 10], -1)

    torch.manual_seed(0)
    diagnosis = inspector.locate(Heads(), torch.randn(16, 8), on=eager(dtype=torch.float16))
    assert diagnosis.findings["cause"].tolist() == ["underflow"]


def test_a_mask_does_not_move_the_blame_for_a_loss_to_the_weights():
    class Masked(nn.Module):
        def forward(self, x):
            return ((x + 300) - 300).masked_fill(torch.arange(16) == 0, -1e9)

    torch.manual_seed(0)
    findings = inspector.locate(Masked(), torch.randn(8, 16), on=eager(dtype=torch.bfloat16)).findings
    assert findings[["op", "cause"]].values.tolist() == [["aten.sub.Tensor", "rounding"]]


def test_a_fault_before_a_random_draw_has_no_impact_figure():
    class Sampling(nn.Module):
        def forward(self, x):
            return torch.multinomial(x.softmax(-1), 1)

    model, x = perceptron(layers=1)
    culprits = inspector.locate(nn.Sequential(model, Sampling()), x, on=scaling(-1, eager())).culprits
    assert (culprits["module"].tolist(), culprits["impact"].isna().all()) == (["0.0"], True)


@pytest.mark.parametrize(("factor", "verdict"), [(1, "healthy"), (1 + 1e-5, "inconclusive"), (1 + 1e-3, "faulty")])
@pytest.mark.parametrize("backend", ["target", "XnnpackBackend"])
def test_many_float32_layers_pass_as_one_only_by_the_rounding_that_they_have(tmp_path, backend, factor, verdict):
    target = scaling(factor, named(backend, plain), "14.weight")
    diagnosis = inspector.capture(*perceptron(8), tmp_path, on=target).diagnose(precision="float32")
    assert diagnosis.verdict == verdict
    assert ("inspector.locate" in repr(diagnosis)) == (verdict != "healthy")


@pytest.mark.parametrize(("times", "verdict"), [(2.5, "healthy"), (10, "inconclusive")])
def test_a_target_may_round_a_few_times_as_much_as_pytorch(tmp_path, times, verdict):
    torch.manual_seed(0)
    model, x = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(8))), torch.randn(16, 256)

    def rounding_more(program):
        rounded, exact = model(x).detach(), copy.deepcopy(model).double()(x.double()).detach()
        return lambda x: (exact + times * (exact - rounded)).float()

    assert inspector.capture(model, x, tmp_path, on=rounding_more).diagnose().verdict == verdict


@pytest.mark.parametrize(("factor", "verdict"), [(1, "healthy"), (1.01, "inconclusive")])
def test_many_float16_layers_do_not_pass_as_one_on_sums_that_may_be_narrow(tmp_path, factor, verdict):
    torch.manual_seed(0)
    model, x = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(8))).half(), torch.randn(16, 256).half()
    target = scaling(factor, named("XnnpackBackend", plain), "7.weight")
    assert inspector.capture(model, x, tmp_path, on=target).diagnose().verdict == verdict

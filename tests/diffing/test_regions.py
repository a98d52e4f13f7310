"""Large values do not hide small ones."""

import pytest
import torch
from cases import QUANTIZED
from torch import nn

import inspector
from inspector.diffing.accuracy import AccuracyComparison
from inspector.diffing.parts import Build, methods_of
from inspector.dump import session_of

CAUSAL = torch.ones(16, 16, dtype=torch.bool).triu(1)
LAYOUTS = {
    "a mask": lambda small, large: small.masked_fill(CAUSAL, -1e9),
    "an added mask": lambda small, large: small - 1e4 * CAUSAL,
    "the least float": lambda small, large: small.masked_fill(CAUSAL, torch.finfo(torch.bfloat16).min),
    "columns": lambda small, large: torch.cat([large, small], 1),
    "one column": lambda small, large: torch.cat([large, small[:, :1]], 1),
    "rows": lambda small, large: torch.cat([small, large], 0),
    "flat": lambda small, large: torch.cat([large.flatten(), small.flatten()]),
    "three scales": lambda small, large: torch.cat([large, large / 12, small], 1),
    "a mask and boxes": lambda small, large: torch.cat([large, small.masked_fill(CAUSAL, -1e9)], 1),
}


class Returns(nn.Module):
    def __init__(self, tensor):
        super().__init__()
        self.tensor = tensor

    def forward(self, x):
        return self.tensor


@pytest.fixture
def compared(tmp_path):
    def diff(old, new, **limits):
        dumps = (inspector.capture(Returns(one), torch.ones(1), tmp_path / str(n)) for n, one in enumerate((old, new)))
        return inspector.diff(*dumps, **limits)

    return diff


def heads(dtype=torch.float32):
    """Scores in 0..1 and boxes in pixels, computed in that type."""
    x, first, second = torch.randn(3, 16, 16, generator=torch.Generator().manual_seed(0)).to(dtype)
    return (x @ first / 4).sigmoid(), 320 + 320 * (x @ second / 4).sigmoid()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_wrong_small_part_fails_and_a_sound_one_passes(compared, layout, dtype):
    join, (scores, boxes) = LAYOUTS[layout], heads(dtype)
    if layout == "an added mask":
        scores = scores.float()  # bfloat16 has no digits left beside the mask
    expected = join(*heads())
    assert compared(expected, join(scores, boxes).to(dtype)).verdict == "passed"
    for wrong in (-scores, scores.flip(0), torch.zeros_like(scores)):
        assert compared(expected, join(wrong, boxes).to(dtype)).verdict == "regressed"


def test_a_mask_does_not_loosen_the_tolerance(compared):
    scores, join = heads()[0], LAYOUTS["a mask"]
    found = compared(join(scores, None), join(scores * 1.0002, None))
    assert found.outputs["region_rel_l2"].item() == pytest.approx(2e-4, rel=0.01)
    assert "in the values under 1, where 1.0e-04 is allowed" in " ".join(repr(found).split())
    assert compared(join(scores, None), join(scores * 1.0002, None), max_error=1e-3).verdict == "passed"


def test_a_mask_of_zeros_is_judged(compared):
    assert compared(-1e9 * CAUSAL, -1e9 * CAUSAL + 1).verdict == "regressed"


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "function",
    [
        lambda y: (5 * y).softmax(-1),
        lambda y: (2 * y - 6).sigmoid(),
        lambda y: 1000 * (y - 1.5).relu(),
        lambda y: nn.functional.gelu(3 * y),
        lambda y: y * torch.logspace(-3, 3, 64).to(y.dtype),
    ],
    ids=["softmax", "sigmoid", "relu", "gelu", "channels"],
)
def test_tails_and_quiet_channels_are_no_alarm(compared, function, dtype):
    generator = torch.Generator().manual_seed(1)
    x, weight = torch.randn(16, 32, generator=generator), torch.randn(32, 64, generator=generator) / 32**0.5
    assert compared(function(x @ weight), function(x.to(dtype) @ weight.to(dtype))).verdict == "passed"


def test_what_cancels_to_nothing_is_no_alarm(compared):
    tone = torch.cos(torch.arange(1024.0, dtype=torch.float64) * torch.pi / 16)
    assert compared(torch.fft.rfft(tone.float()).abs(), torch.fft.rfft(tone).abs().float()).verdict == "passed"


@pytest.mark.parametrize("together", [True, False], ids=["one output", "two outputs"])
def test_better_boxes_do_not_excuse_ruined_scores(together):
    (method,) = methods_of(Build(session_of(inspector.load(QUANTIZED / "troubled")).recording, list)).values()
    scores, boxes = heads()

    def outputs(*parts):
        return [torch.cat(parts, 1)] if together else list(parts)

    def status(new_scores):
        exact = outputs(boxes, scores)
        comparison = AccuracyComparison((method.graph, method.graph), (lambda run: exact, lambda run: exact))
        comparison.add((0, 0), (outputs(boxes * 1.02, scores * 1.02), outputs(boxes * 1.01, new_scores)))
        return comparison.row()["status"]

    assert (status(scores * 1.03), status(-scores)) == ("closer", "further")


@pytest.mark.parametrize(("factor", "verdict"), [(1, "passed"), (0, "regressed")])
def test_a_shared_offset_hides_no_broken_layer_between_two_bfloat16_builds(tmp_path, factor, verdict):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(16, 64)).bfloat16(), torch.randn(8, 16).bfloat16()
    model[0].bias.data -= 20

    def scaled(program):
        program.state_dict["0.weight"].data.mul_(factor)
        return program.module()

    baseline = inspector.capture(model, x, tmp_path / "old", on=lambda program: program.module())
    found = inspector.diff(baseline, inspector.capture(model, x, tmp_path / "new", on=scaled))
    assert (found.verdict, found.outputs["differs"].any()) == (verdict, False)

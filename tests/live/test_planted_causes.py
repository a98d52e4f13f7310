"""Each cause, planted in the program that the real runtime executes."""

import pytest
import torch
from capture import Case, capture
from torch import nn

import inspector


class Layer(nn.Module):
    """Its constants can be changed without changing its graph."""

    def __init__(self):
        super().__init__()
        self.conv, self.gain = nn.Conv2d(3, 8, 3, padding=1), nn.Parameter(torch.ones(3, 8, 8, 8))
        self.order, self.ceiling = (0, 1, 3, 2), 50.0

    def forward(self, x):
        return (self.conv(x) * self.gain).clamp(-50.0, self.ceiling).permute(self.order)


def spoil(region):
    return lambda model: model.gain[region].uniform_(2, 3)


def round_weights(model):
    model.conv.weight.copy_(model.conv.weight.bfloat16())


FAULTS = {
    "wrong scale": lambda model: model.gain.mul_(1.1),
    "wrong offset": lambda model: model.conv.bias.add_(0.01),
    "few channels": spoil((slice(None), 6)),
    "spatial border": spoil((..., 0)),
    "one batch item": spoil(2),
    "permuted layout": lambda model: setattr(model, "order", (0, 2, 3, 1)),
    "saturation": lambda model: setattr(model, "ceiling", 0.5),
    "reduced precision": round_weights,
    "all zeros": lambda model: model.gain.zero_(),
}


def diagnosed(folder, model, inputs, **options):
    capture(Case("", {"forward": model}, [("forward", inputs)], buffer_bytes=1 << 20, **options), folder)
    return inspector.load(folder).diagnose()


@pytest.mark.parametrize("xnnpack", [False, True])
@pytest.mark.parametrize("cause", FAULTS)
def test_cause(cause, xnnpack, tmp_path):
    torch.manual_seed(0)
    diagnosis = diagnosed(tmp_path, Layer(), (torch.randn(3, 3, 8, 8),), fault=FAULTS[cause], xnnpack=xnnpack)
    assert diagnosis.culprits["cause"].tolist() == [cause]


def test_overflow(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.LayerNorm(64), nn.Tanh())
    x = torch.randn(4, 64)
    diagnosis = diagnosed(tmp_path, model, (x,), fault=lambda model: model[0].weight.fill_(3e38))
    assert diagnosis.culprits[["module", "cause"]].values.tolist() == [["0", "overflow"]]


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.arange(8.0))

    def forward(self, x):
        return self.total.add_(x) * 2


def test_a_buffer_whose_first_values_never_reached_the_device(tmp_path):
    assert diagnosed(tmp_path, Counter(), (torch.randn(8),)).findings["cause"].tolist() == ["unset state"]


@pytest.mark.parametrize(("window", "stride"), [(1, 1), (1, 2), (3, 1)])
def test_dynamic_convolutions_are_replayed_as_xnnpack_runs_them(window, stride, tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(8, 8, window, stride))
    diagnosed(tmp_path, model, (torch.randn(2, 8, 6, 6),), xnnpack=True, dynamic_int8=True)
    assert inspector.load(tmp_path).errors()["introduced"].max() < 1e-6


class Attention(nn.Module):
    """A mask's -inf is there all along; the NaN comes of a row that is masked whole."""

    def __init__(self):
        super().__init__()
        self.softmax, self.out = nn.Softmax(-1), nn.Linear(4, 4)

    def forward(self, scores, mask):
        return self.out(self.softmax(scores.masked_fill(mask, -torch.inf)))


def test_a_nan_that_comes_of_a_mask_starts_where_it_is_made(tmp_path):
    mask = torch.ones(4, 4, dtype=torch.bool).triu()
    assert diagnosed(tmp_path, Attention(), (torch.randn(4, 4), mask)).first_nonfinite["module"] == "softmax"


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.first, self.last = function, nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return self.last(self.function(self.first(x)))


@pytest.mark.parametrize("xnnpack", [False, True])
@pytest.mark.parametrize(
    ("function", "maker"),
    [
        (lambda x: (x * 300).exp(), "aten_exp_default"),
        (lambda x: torch.where(x > 0, x.log(), (x * 0) / (x * 0)), "aten_div_tensor"),
    ],
)
def test_the_trail_passes_over_discarded_nans_and_into_delegates(function, maker, xnnpack, tmp_path):
    torch.manual_seed(0)
    start = diagnosed(tmp_path, Apply(function), (torch.randn(4, 8),), xnnpack=xnnpack).first_nonfinite
    assert start["first_node"] == maker


def test_a_nan_in_one_input_row_excuses_no_other_row(tmp_path):
    x = torch.randn(4, 8)
    x[0, 0] = torch.nan
    diagnosis = diagnosed(
        tmp_path, Apply(torch.sigmoid), (x,), xnnpack=True, fault=lambda m: m.last.bias.fill_(torch.nan)
    )
    assert diagnosis.verdict == "faulty"

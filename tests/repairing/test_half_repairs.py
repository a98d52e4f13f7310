"""Each repair is held against a plain run of the model, with the printed code pasted as a user would."""

import copy
import re
from collections import OrderedDict

import pytest
import torch
from real_bugs import CASES
from torch import nn

import inspector

HALF = inspector.targets.eager(dtype=torch.float16)


def chain(**layers):
    return nn.Sequential(OrderedDict(layers)).eval().requires_grad_(False)


def error(actual, expected):
    return float((actual.double() - expected).norm() / expected.norm())


def pasted(repaired, model):
    exec(repaired.code, scope := {"model": copy.deepcopy(model)})
    return scope["model"]


def chosen(repaired):
    return repaired.trials.set_index("chosen").loc[True]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", ["half_rms_overflow", "half_normalize_epsilon"])
def test_a_reported_bug_needs_one_layer(name):
    case = CASES[name]()
    model, inputs, before = case["model"], case["inputs"], copy.deepcopy(case["model"].state_dict())
    repaired = inspector.repair(model, inputs, on=case["target"])
    assert (repaired.verdict, chosen(repaired)["layers"]) == ("repaired", [case["module"]])
    with torch.no_grad():
        assert torch.equal(repaired.build()(*inputs), pasted(repaired, model)(*inputs))
        assert error(repaired.build()(*inputs), model(*inputs)) == pytest.approx(chosen(repaired)["error"], rel=0.01)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def test_a_sound_model_has_nothing_to_repair():
    repaired = inspector.repair(chain(a=nn.Linear(8, 8), b=nn.GELU()), torch.randn(4, 8), on=HALF)
    assert (repaired.verdict, repaired.code, len(repaired.trials)) == ("nothing to repair", "", 1)
    assert repaired.build()(torch.randn(4, 8)).dtype == torch.float16


def loud(peak):
    model, x = (
        chain(a=nn.Linear(16, 16), loud=nn.Linear(16, 16), norm=nn.LayerNorm(16), b=nn.Linear(16, 4)),
        torch.randn(8, 16),
    )
    factor = peak / model[:2](x).abs().max()
    model.loud.weight *= factor
    model.loud.bias *= factor
    return model, x


def test_a_layer_that_barely_fits_gets_room_for_the_next_input():
    model, x = loud(60_000)
    assert error(copy.deepcopy(model).half()(x.half()), model(x)) < 0.003
    assert copy.deepcopy(model).half()(2 * x.half()).isnan().any()
    repaired = inspector.repair(model, x, on=HALF)
    assert re.fullmatch(r"under 2x headroom: 55,\d+ in the module loud", repaired.trials["result"][0])
    assert (repaired.verdict, chosen(repaired)["layers"]) == ("repaired", ["loud", "norm"])
    assert error(repaired.build()(2 * x), model(2 * x)) < 0.003


class Scores(nn.Module):
    """Its own product overflows, and not its children's."""

    def __init__(self):
        super().__init__()
        self.query, self.key = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        return (self.query(x) @ self.key(x).T / 1e5).softmax(-1)


def test_a_modules_own_operators_go_to_float32_without_its_children():
    model, x = Scores().eval().requires_grad_(False), 400 * torch.randn(8, 16)
    repaired = inspector.repair(model, x, on=HALF)
    assert (repaired.verdict, chosen(repaired)["layers"]) == ("repaired", [""])
    assert pasted(repaired, model).query.weight.dtype == torch.float16
    assert error(pasted(repaired, model)(x), model(x)) < 0.003


class Tame(nn.Module):
    """A mask and a cube that saturates its tanh are both huge, and do no harm."""

    def forward(self, x):
        x = 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.045 * x**3)))
        return (x / 50 + torch.full_like(x, torch.finfo(x.dtype).min).triu(1)).softmax(-1)


def test_huge_values_that_do_no_harm_are_left_alone():
    assert inspector.repair(Tame(), 40 * torch.randn(8, 8), on=HALF).verdict == "nothing to repair"


class Offset(nn.Module):
    def forward(self, x):
        return x + 300 - 300


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_layer_that_rounds_is_chosen_among_many(dtype):
    layers = {f"layer{index}": nn.Linear(16, 16) for index in range(4)}
    model = chain(first=nn.Linear(16, 16), offset=Offset(), **layers)
    inputs = [torch.randn(8, 16) for _ in range(6)]
    repaired = inspector.repair(model, inputs, on=inspector.targets.eager(dtype=dtype))
    assert (repaired.verdict, chosen(repaired)["layers"]) == ("repaired", ["offset"])
    assert chosen(repaired)["error"] == pytest.approx(max(error(repaired.build()(x), model(x)) for x in inputs[4:]))
    assert "on 2 unseen inputs" in repr(repaired)


def test_tied_weights_stay_narrow_where_they_are_not_needed_wide():
    model, x = loud(200_000)
    model.a.weight = model.loud.weight = nn.Parameter(model.loud.weight / 400, requires_grad=False)
    repaired = inspector.repair(model, x, on=HALF)
    fixed = pasted(repaired, model)
    assert (fixed.a.weight.dtype, fixed.loud.weight.dtype) == (torch.float16, torch.float32)
    assert error(fixed(x), model(x)) < 0.003


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_half_checkpoint_is_held_to_its_values_in_float32(dtype):
    model, x = loud(100_000)
    repaired = inspector.repair(model.to(dtype), x.to(dtype), on=HALF)
    assert repaired.verdict == "repaired"
    assert error(pasted(repaired, model)(x.to(dtype)), model.float()(x.to(dtype).float())) < 0.003


class Remembering(nn.Module):
    def forward(self, x, cache):
        cache["sum"] = cache.get("sum", 0) + x + 300 - 300
        return cache["sum"]


class Stepping(nn.Module):
    def __init__(self):
        super().__init__()
        self.memory, self.head = Remembering(), nn.Linear(8, 8)

    def forward(self, x, cache):
        return self.head(self.memory(x, cache))


def test_a_dictionary_that_the_model_writes_to_stays_the_callers():
    model, x = Stepping().requires_grad_(False), torch.randn(4, 8)
    repaired = inspector.repair(model, {"x": x, "cache": {}}, on=HALF)
    assert repaired.verdict == "repaired"
    for function in (pasted(repaired, model), repaired.build()):
        function(x, cache := {})
        assert error(function(x, cache), model(x, {"sum": x})) < 0.003


def test_the_code_keeps_an_encoder_off_the_path_that_ignores_the_casts():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2).eval()
    inputs = {"src": 300 * torch.randn(2, 6, 16), "src_key_padding_mask": (torch.arange(6) > 3).expand(2, 6)}
    repaired = inspector.repair(model, inputs, on=HALF)
    assert repaired.verdict == "repaired"
    with torch.no_grad():
        assert error(pasted(repaired, model)(**inputs)[:, :4], model(**inputs)[:, :4]) < 0.003


def test_the_last_layer_may_return_float32():
    def spread(outputs, reference, inputs):
        return (outputs.softmax(-1) - reference.softmax(-1)).abs().max()

    model, target = chain(a=nn.Linear(16, 16), head=nn.Linear(16, 16)), inspector.targets.eager(dtype=torch.bfloat16)
    model.head.bias += 100
    repaired = inspector.repair(model, torch.randn(8, 16), on=target, metric=spread, goal=0.002)
    assert (repaired.verdict, chosen(repaired)["layers"]) == ("repaired", ["head"])


def test_an_exported_program_is_sent_back_for_its_module():
    model, x = loud(200_000)
    with pytest.raises(inspector.InspectorError, match="give the module itself"):
        inspector.repair(torch.export.export(model, (x,)), x, on=HALF)

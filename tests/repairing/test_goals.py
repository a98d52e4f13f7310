"""The user's metric and goal, the inputs that check a repair, and how a result is shown."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch
from cases import QUANTIZED
from torch import nn

import inspector
from inspector.repairing.choosing import LayerChoice

HALF = inspector.targets.eager(dtype=torch.float16)


class Result(NamedTuple):
    states: torch.Tensor


class Offset(nn.Module):
    def forward(self, x, offset):
        return x + offset - offset


class Padded(nn.Module):
    """It rounds away the rows that are padding, and the others too if `offset` is large."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.linear, self.offset = nn.Linear(8, 8).requires_grad_(False), Offset()

    def forward(self, x, mask, offset):
        return Result(self.offset(self.linear(x), offset + 2000 * (1 - mask)))


def run(offset=0.0):
    return {"x": torch.randn(6, 8), "mask": (torch.arange(6) < 4).float()[:, None], "offset": torch.tensor(offset)}


def cosine(outputs, reference, inputs):
    ours, theirs = (side.states * inputs["mask"] for side in (outputs, reference))
    return torch.cosine_similarity(ours.flatten(), theirs.flatten(), 0)


def decibels(outputs, reference, inputs):
    noise = (outputs.states - reference.states) * inputs["mask"]
    return 20 * torch.log10(reference.states.norm() / noise.norm())


def test_a_metric_can_leave_padding_out():
    assert inspector.repair(Padded(), run(), on=HALF).verdict == "repaired"
    assert inspector.repair(Padded(), run(), on=HALF, metric=cosine, goal=0.9999).verdict == "nothing to repair"


@pytest.mark.parametrize(
    ("metric", "goal"), [(cosine, 0.9999), (decibels, 40), (lambda *sides: 1 - cosine(*sides), 1e-4), (cosine, None)]
)
def test_a_metric_may_run_either_way(metric, goal):
    model, inputs = Padded(), run(1000.0)
    repaired = inspector.repair(model, inputs, on=HALF, metric=metric, goal=goal)
    assert repaired.verdict == "repaired"
    assert cosine(repaired.build()(**inputs), model(**inputs), inputs) > 0.9999


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": lambda *_: 0.0, "goal": 0.1}, "no model could fail it"),
        ({"metric": cosine, "goal": 99}, "the reference itself has 1; give at most that"),
        ({"goal": -1}, "give at least that"),
        ({"goal": math.nan}, "as a number"),
        ({"metric": lambda outputs, reference: 0}, r"metric\(outputs, reference, inputs\) must return one number"),
        ({"metric": "cosine"}, "give a function"),
        ({"float_model": Padded()}, "is for a file"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(inspector.InspectorError, match=message):
        inspector.repair(Padded(), run(), on=HALF, **options)


def test_a_repair_that_misses_on_unseen_inputs_is_not_called_one():
    model, tiny = Padded(), run() | {"x": torch.randn(6, 8) * 1e-6, "mask": torch.ones(6, 1)}
    model.linear.bias.zero_()
    repaired = inspector.repair(model, run(1000.0), on=HALF, check_inputs=tiny)
    assert (repaired.verdict, repaired.code) == ("not repaired", "")
    assert repaired.trials["search_error"].iloc[-1] < repaired.goal < repaired.trials["error"].iloc[-1]
    assert "and not on the others" in repaired.notes[0]


@pytest.mark.parametrize("size", [4e4, 1e6])
def test_unseen_inputs_need_headroom_too_whatever_the_metric(size):
    huge = run() | {"x": torch.full((6, 8), size)}
    repaired = inspector.repair(Padded(), run(), on=HALF, check_inputs=huge, metric=cosine, goal=0.5)
    assert repaired.verdict == "repaired"
    assert repaired.build()(**huge | {"x": 2 * huge["x"]}).states.isfinite().all()


def test_an_assumed_goal_follows_what_the_reference_scores_on_each_input():
    def loss(outputs, reference, inputs):
        return nn.functional.cross_entropy(outputs, reference.argmax(-1))

    torch.manual_seed(0)
    inputs = [size * torch.randn(16, 8) for size in (4, 4, 4, 1)]
    repaired = inspector.repair(nn.Linear(8, 8), inputs, on=HALF, metric=loss)
    assert repaired.verdict == "nothing to repair"
    assert "The goal is at most" in " ".join(repr(repaired).split())


@dataclass
class Counted:
    logits: torch.Tensor
    length: int


@pytest.mark.parametrize("form", [Counted, dict])
def test_a_metric_gets_the_outputs_as_the_module_returns_them(form):
    class Model(nn.Linear):
        def forward(self, x):
            return form(logits=super().forward(x), length=len(x))

    def metric(outputs, reference, inputs):
        ours, theirs = (side if form is dict else vars(side) for side in (outputs, reference))
        assert theirs["length"] == 4
        return (ours["logits"] - theirs["logits"]).abs().max()

    repaired = inspector.repair(Model(8, 8), torch.ones(4, 8), on=HALF, metric=metric, goal=0.1)
    assert repaired.verdict == "nothing to repair"


def test_a_reference_of_nan_is_refused():
    with pytest.raises(inspector.InspectorError, match="the reference itself gives NaN in run 0"):
        inspector.repair(nn.Linear(4, 4), torch.full((2, 4), math.nan), on=inspector.targets.eager())


def test_a_trouble_that_only_the_last_inputs_show_is_repaired_too():
    inputs = [run(), run(), run(), run(1000.0)]
    repaired = inspector.repair(Padded(), inputs, on=HALF, metric=cosine, goal=0.9999)
    assert repaired.verdict == "repaired"
    assert "shows only on the inputs that were kept for the check" in repaired.notes[0]
    assert "unseen input" not in repr(repaired).partition(".")[0]


def test_a_repeated_input_checks_nothing():
    inputs = run()
    assert "No input was left unseen" in inspector.repair(Padded(), inputs, on=HALF, check_inputs=inputs).notes[-1]


def test_a_goal_out_of_reach_gives_the_best_that_was_run():
    repaired = inspector.repair(
        Padded().double(), {name: one.double() for name, one in run().items()}, on=HALF, goal=1e-12
    )
    assert repaired.verdict == "improved"
    assert repaired.trials.query("chosen")["error"].item() == repaired.trials["error"].min()
    assert repaired.notes[0] == "No change that was run reaches the goal."


def test_without_time_it_gives_the_model_as_it_is():
    repaired = inspector.repair(Padded(), run(), on=HALF, budget=0)
    assert (repaired.verdict, repaired.code) == ("not repaired", "")
    assert "ran out of its budget= of 0 s" in repaired.notes[1]


def test_without_time_nothing_is_called_sound():
    for target in (HALF, inspector.targets.eager()):
        assert inspector.repair(nn.Linear(4, 4), torch.ones(2, 4), on=target, budget=0).verdict == "not repaired"


def test_every_view_has_the_same_figures():
    repaired = inspector.repair(Padded(), run(), on=HALF)
    trials, (axes,) = repaired.trials, inspector.plot.trials(repaired, cost="time").axes
    assert [tuple(points.get_offsets()[0]) for points in axes.collections] == list(
        zip(trials["time"], trials["error"], strict=True)
    )
    for view in (repr(repaired), repaired._repr_html_()):
        assert "REPAIRED" in view
        assert f"{trials['error'][0]:.3g}" in view
        assert "model.to(torch.float16)" in view


def test_layers_are_chosen_by_their_loss_for_their_bytes():
    errors = {f"layer{index}": 0.001 for index in range(40)} | {"layer7": 0.03, "layer20": 0.03, "layer31": 0.1}
    sizes, calls = dict.fromkeys(errors, 100) | {"layer7": 10_000}, []

    def loss(in_float):
        calls.append(in_float)
        return math.hypot(*(error for layer, error in errors.items() if layer not in in_float))

    assert LayerChoice(sizes, loss, loss).layers(0.035) == ["layer20", "layer31"]
    assert len(set(calls)) < len(errors)
    assert LayerChoice(sizes, loss, loss).layers(0.02) == ["layer7", "layer20", "layer31"]


def test_the_advice_from_a_dump_takes_a_metric_too():
    def relative(outputs, reference, inputs):
        return (outputs - reference).norm() / reference.norm()

    def similarity(outputs, reference, inputs):
        assert inputs[0] is inputs["x"]
        return 1 - relative(outputs, reference, inputs) / 2

    dump = inspector.load(QUANTIZED / "troubled_xnnpack")
    plain, own = dump.quantization(), dump.quantization(metric=similarity)
    assert own["impact"].tolist() == pytest.approx((plain["impact"] / 2).tolist(), abs=1e-6)
    assert dump.suggest_float(target=0.995, metric=similarity)["layer"].tolist() == ["spiky", "wide"]
    halves = (dump.suggest_quantization()["output_error"] / 2).tolist()
    assert dump.suggest_quantization(metric=similarity)["output_error"].tolist() == pytest.approx(halves, abs=1e-6)

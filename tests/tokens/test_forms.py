"""Language models of other shapes, captured here. The witness is a plain call of the model."""

import copy

import pytest
import torch
from torch import nn

import inspector
from inspector.tokens.scores import compare_choices, compare_scores

PROMPT = torch.tensor([3, 9, 27, 31, 43, 29])


class Model(nn.Module):
    def __init__(self, finish=lambda logits: logits):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head, self.finish = nn.Embedding(50, 16), nn.Linear(16, 50), finish

    def forward(self, tokens):
        return self.finish(self.head(self.embed(tokens)))


def negating(program):
    program.state_dict["head.weight"].data.neg_()
    return inspector.targets.eager()(program)


def plain_row(prompt):
    """Of the batch's worst item."""
    model = Model()
    wrong = copy.deepcopy(model)
    wrong.head.weight.data.neg_()
    reference, device = (one(prompt)[..., -1, :].reshape(-1, 50).detach().log_softmax(-1) for one in (model, wrong))
    divergences = (reference.exp() * (reference - device)).sum(-1)
    worst = divergences.argmax()
    return [float(divergences[worst]), int(device[worst].argmax()), int(reference[worst].argmax())]


@pytest.mark.parametrize(
    ("shape", "finish"),
    [
        ((6,), lambda logits: logits),
        ((6,), lambda logits: logits[-1]),
        ((6,), lambda logits: logits[None]),
        ((1, 6), lambda logits: logits[0]),
        ((1, 6), lambda logits: logits[:, -2:]),
        ((1, 6), lambda logits: logits.transpose(0, 1)),
        ((2, 3), lambda logits: logits),
        ((2, 3), lambda logits: logits[:, -1]),
        ((2, 3), lambda logits: logits.flatten(0, 1)),
        ((2, 3), lambda logits: logits.transpose(0, 1)),
        ((2, 3), lambda logits: logits[:, None]),
        ((6,), lambda logits: logits.softmax(-1)),
        ((2, 3), lambda logits: logits.softmax(-1)),
        ((2, 3), lambda logits: logits.log_softmax(-1)),
    ],
)
def test_the_row_is_the_last_tokens_in_every_form(shape, finish, tmp_path):
    row = inspector.capture(Model(finish).eval(), PROMPT.view(shape), tmp_path, on=negating).tokens().iloc[0]
    assert row[["kl", "device_token", "reference_token"]].tolist() == pytest.approx(plain_row(PROMPT.view(shape)), 1e-4)
    assert row[["tokens", "worst_layer", "status"]].tolist() == [shape[-1], "head", "compared"]


def test_scores_of_no_known_kind_have_tokens_and_no_divergence(tmp_path):
    table = inspector.capture(Model(torch.sigmoid).eval(), PROMPT, tmp_path, on=negating).tokens()
    assert table[["device_token", "reference_token"]].values.tolist() == [plain_row(PROMPT)[1:]]
    assert table["kl"].isna().all()
    assert "no KL" in table["status"][0]


def test_scores_that_cannot_be_placed_are_refused(command, tmp_path):
    model = Model(lambda logits: torch.stack([logits, -logits], -2)).eval()
    row = inspector.capture(model, PROMPT[None], tmp_path, on=negating).tokens().iloc[0]
    assert row[["kl", "top1_agrees", "device_token"]].isna().all()
    assert "shape [1, 6, 2, 50]" in row["status"]
    assert command("tokens", tmp_path)[0] == 2


@pytest.mark.parametrize("device", [[0.0, 0.0, 0.0], [0.4, 0.6, 1.0], [-0.2, 0.3, 0.9]])
def test_a_device_that_returns_no_probabilities_gets_no_divergence(device):
    row = compare_scores(torch.tensor(device), torch.tensor([0.2, 0.3, 0.5]), (4,), -1)
    assert (torch.tensor(row["kl"]).isnan(), "not probabilities" in row["status"]) == (True, True)


def test_padding_is_passed_over_and_a_batch_is_not_taken_for_tokens():
    logits = torch.eye(4) * 5
    assert compare_scores(logits, logits, (4,), 1)["device_token"] == 1
    assert compare_scores(logits[None, 1:], logits[None, 1:], (1, 4), 2)["device_token"] == 2
    assert not compare_scores(logits[[0, 1, 2, 0]], logits, (4, 8), 1)["top1_agrees"]
    row = compare_choices(torch.tensor([[7, 2, 9]]), torch.tensor([[1, 2, 3]]), (1, 3), 1)
    assert (row["top1_agrees"], row["device_token"], row["reference_token"]) == (True, 2, 2)


def test_rounding_is_not_blamed_on_a_layer(tmp_path):
    def rounding(program):
        run = inspector.targets.eager()(program)
        return lambda tokens: torch.utils._pytree.tree_map(lambda out: out.nextafter(out * 2), run(tokens))

    table = inspector.capture(Model().eval(), PROMPT, tmp_path, on=rounding).tokens()
    assert 0 < table["rel_l2"][0] < 1e-6
    assert table[["worst_layer", "worst_layer_error"]].isna().all(axis=None)


@pytest.mark.parametrize(("crashing", "words"), [({3, 4}, "2 of 2 runs"), ({4}, "1 of 2 runs"), (set(), None)])
def test_a_crash_leads_the_answer_and_sets_the_status(crashing, words, command, tmp_path):
    def target(program):
        run = inspector.targets.eager()(program)
        return lambda tokens: 1 / 0 if int(tokens[0]) in crashing else run(tokens)

    inspector.capture(Model().eval(), [(PROMPT,), (PROMPT + 1,)], tmp_path, on=target)
    status, out, _ = command("tokens", tmp_path)
    as_csv, _, error = command("tokens", tmp_path, "--format", "csv")
    assert (status, as_csv) == ((2, 2) if crashing else (0, 0))
    assert out.startswith(f"{words} did not finish" if crashing else "The device chooses the same token")
    assert ("did not finish" in error) == bool(crashing)


@pytest.mark.parametrize(
    ("reference", "device", "dtype", "margin", "difference"),
    [
        ([2, 1.95, 0], [1.9, 2, 0], torch.float32, 0.05, "near tie"),
        ([2, 2, 0], [1.99, 2, 0], torch.float32, 0, "near tie"),
        ([2, 1.85, 0], [1.9, 2, 0], torch.float32, 0.15, "fault"),
        ([2, 1.95, 0], [0, 0, 2], torch.float32, 0.05, "fault"),  # the two best are tied, and it takes a third
        ([2, 1.95, 0], [0, 2, 0], torch.float32, 0.05, "fault"),  # it breaks the tie by far more than rounding
        ([2, 1.95, 0], [2, float("nan"), 0], torch.float32, 0.05, "fault"),
        ([20, 19.75, 0], [19.875, 20, 0], torch.bfloat16, 0.25, "near tie"),  # two steps of that type
        ([-70, -70.5, -90], [-71, -70, -90], torch.bfloat16, 0.5, "fault"),  # one step, but far other probabilities
        ([20, 19.5, 0], [19.875, 20, 0], torch.bfloat16, 0.5, "fault"),
        ([2, 1.95, 0], [2, 0, 0], torch.float32, 0.05, None),
    ],
)
def test_a_near_tie_and_a_fault(reference, device, dtype, margin, difference):
    row = compare_scores(torch.tensor([device], dtype=dtype), torch.tensor([reference]).float(), (1,), -1)
    assert (row["margin"], row.get("difference")) == (pytest.approx(margin, abs=1e-6), difference)
    assert not str(row["margin"]).startswith("-")


@pytest.mark.parametrize(("on", "difference"), [("float16", "near tie"), ("a wrong bias", "fault")])
def test_a_tie_that_a_faulty_layer_breaks_is_a_fault(tmp_path, on, difference):
    def wrong_bias(program):
        program.state_dict["head.bias"].data[0] += 0.05
        return inspector.targets.eager()(program)

    model = Model()
    model.head.weight.data[:2], model.head.bias.data[:2] = 0, torch.tensor([9, 9.001])
    target = inspector.targets.eager(dtype=torch.float16) if on == "float16" else wrong_bias
    table = inspector.capture(model, PROMPT, tmp_path, on=target).tokens(reference="float" if on == "float16" else None)
    assert table[["device_token", "reference_token", "difference"]].values.tolist() == [[0, 1, difference]]

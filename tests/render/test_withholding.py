"""A report has no whole tensor. The witness is every number in the page's text."""

import re

import numpy as np
import pytest
import torch
from cases import LANGUAGE
from torch import nn
from torch.utils._pytree import tree_map

import inspector
from inspector.accuracy.tensor_summary import Contrast, summarise
from inspector.dump import session_of
from inspector.render.tokens import tokens_card


class Model(nn.Module):
    def __init__(self, compute, size):
        super().__init__()
        self.compute, self.weight = compute, nn.Parameter(private(size) * 3)

    def forward(self, x):
        return self.compute(x, self.weight)


def private(*shape):
    return 1000 + 9000 * torch.rand(shape)


def numbers_on(page):
    """The sizes of all numbers, but for those of the libraries' code."""
    text = re.sub(r"<(script|style)(?! type=.application/json)[^>]*>.*?</\1>", "", page, flags=re.DOTALL)
    return np.array(re.findall(r"\d+(?:\.\d+)?(?:e[+-]?\d+)?", text), float)


MODELS = {
    "one number": (1, lambda x, weight: x * weight),
    "a few": (4, lambda x, weight: x * weight),
    "a copy": (5, lambda x, weight: x.flip(0)),
    "broadcast": (4, lambda x, weight: x + weight[:, None].expand(4, 4).reshape(16, 1) * torch.arange(16.0)[:, None]),
    "padded": (3, lambda x, weight: nn.functional.pad(torch.cat([x, weight]), (0, 300))),
    "in many outputs": (16, lambda x, weight: [x * (torch.arange(16) // 2 == part) for part in range(8)]),
}


@pytest.mark.parametrize("fault", [torch.neg, torch.zeros_like, lambda out: out * torch.nan], ids=["-", "0", "NaN"])
@pytest.mark.parametrize("name", MODELS)
def test_no_input_weight_or_output_is_whole(name, fault, tmp_path):
    def target(program):
        run = inspector.targets.eager()(program)
        return lambda x: tree_map(fault, run(x))

    torch.manual_seed(0)
    size, compute = MODELS[name]
    model, x = Model(compute, size).eval(), private(size)
    inspector.report(inspector.capture(model, x, tmp_path / "run", on=target)).save(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "culprit" in page
    numbers, outputs = numbers_on(page), model(x)
    for tensor in (x, model.weight, *(outputs if isinstance(outputs, list) else [outputs])):
        values = tensor.detach()[tensor != 0].unique().numpy()
        shown = np.isclose(values[:, None], numbers, rtol=1e-6, atol=0).any(1)
        assert shown.sum() <= len(values) // 2


def zeroed(expected, **operands):
    """Its errors are the reference's very values."""
    inputs = {name: operand.broadcast_to(expected.shape) for name, operand in operands.items()}
    return summarise(Contrast(torch.zeros_like(expected), expected, expected != 0, inputs))


@pytest.mark.parametrize(("size", "rows"), [(1, 0), (7, 0), (8, 1), (47, 5), (48, 6), (1000, 6)])
def test_at_most_an_eighth_of_the_elements_is_listed(size, rows):
    assert len(zeroed(private(size)).worst) == rows


def test_a_small_operand_is_left_out_of_the_rows():
    kept = zeroed(private(50, 4), whole=private(50, 4), bias=private(4), scale=private())
    assert list(kept.worst.columns[5:]) == ["whole"]


@pytest.mark.parametrize("shape", [(16,), (1, 30), (30, 1), (28, 28), (1, 1, 28, 28), (2, 6, 4, 4)])
def test_a_map_has_no_cell_for_each_row_or_column(shape):
    maps = zeroed(private(*shape)).maps
    assert maps
    for one in maps:
        assert all(block >= 2 or cells == 1 for block, cells in zip(one["block"], np.shape(one["cells"]), strict=True))
        assert max(one["block"]) >= 2


def test_a_histogram_needs_many_distinct_values_and_ends_on_none():
    few = zeroed(private(4).repeat(1000))
    assert (few.values, few.errors, zeroed(private(15)).maps) == (None, None, [])
    expected = -private(1000)
    kept = zeroed(expected).values
    assert kept["low"] < expected.min() < kept["low"] + kept["width"]
    assert kept["low"] == round(kept["low"])
    assert sum(kept["counts"]["reference"]) == 1000


def test_a_language_models_text_is_not_on_the_page(tmp_path):
    dump = inspector.load(LANGUAGE / "one_method")
    inspector.report(dump, quantization=False).save(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    section = page[page.index('id="tokens"') :].partition("</section>")[0]
    assert ("agrees" in section, re.search(r'[">](token|expected)["<]', section)) == (True, None)
    card = tokens_card(session_of(dump).generation(reference="float"), with_tokens=False)
    assert card.headline.startswith("The first token that differs is that of run 1, for position 5. ")

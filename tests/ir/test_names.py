"""Nodes and modules can be named in part."""

import pytest
import torch
from cases import CORPUS, load

from inspector import InspectorError
from inspector.ir.names import completed

KNOWN = ["model.layers.1", "model.layers.10", "model.layers.1.mlp", "model.head", "model.head_norm"]


@pytest.mark.parametrize(
    ("part", "whole"),
    [("layers.1", "model.layers.1"), ("10", "model.layers.10"), ("HEAD", "model.head"), ("mlp", "model.layers.1.mlp")],
)
def test_a_part_stands_for_the_name_that_it_fits_best(part, whole):
    assert completed(part, KNOWN, "no module") == whole


@pytest.mark.parametrize(
    ("part", "message"),
    [("layers", "could be model.layers.1, model.layers.10"), ("model.haed", "nearest are model.head"), ("", "lists")],
)
def test_a_doubt_or_a_miss_names_the_candidates(part, message):
    with pytest.raises(InspectorError, match=message):
        completed(part, KNOWN, "no module")


def test_every_question_takes_a_part(command):
    dump = load("cnn")
    assert torch.equal(dump.tensor("0.conv2"), dump.tensor("aten_convolution_default_2"))
    assert torch.equal(dump.reference("convolution_default_2"), dump.reference("blocks.0.conv2"))
    assert set(dump.profile(module="1.conv1")["module"]) == {"blocks.1.conv1"}
    assert "convolution in blocks.0.conv2" in command("show", CORPUS / "fault_channel", "0.conv2")[1]
    quantized = load("cnn_int8")
    assert quantized.output_errors(keep_float="0.conv2").equals(quantized.output_errors(keep_float="blocks.0.conv2"))

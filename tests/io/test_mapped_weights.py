"""Weights are mapped from the record. torch.load is the witness."""

import io
import os
import zipfile

import pytest
import torch
from cases import GRAPH, members, rewrite_record

import inspector
from inspector.io.mapped_weights import map_weights

WEIGHTS = f"{GRAPH}_state_dict"


def mapped(tmp_path, content, name="weights"):
    torch.save(content, saved := io.BytesIO())
    with zipfile.ZipFile(tmp_path / "record", "w") as archive:
        archive.writestr("before", bytes(70_000))
        archive.writestr(name, saved.getvalue())
        archive.writestr("after", b"more")
    with open(tmp_path / "record", "rb") as file, zipfile.ZipFile(file) as archive:
        return map_weights(file, archive, name)


@pytest.mark.parametrize("name", ["a", "ab", "abc", "abcd"])
def test_mapped_tensors_are_those_saved_at_every_alignment(tmp_path, name):
    base = torch.randn(6, 5)
    content = {"view": base.t()[1:, 2:], "parameter": torch.nn.Parameter(base), "empty": torch.empty(0, 3)}
    content |= {str(dtype): base.to(dtype) for dtype in (torch.bfloat16, torch.float64, torch.int8, torch.bool)}
    torch.testing.assert_close(mapped(tmp_path, content, name), content, rtol=0, atol=0)


def test_tensors_with_attributes_are_mapped_too(tmp_path):
    content = {"buffer": torch.arange(4.0), "parameter": torch.nn.Parameter(torch.ones(3))}
    for tensor in content.values():
        tensor._is_hf_initialized = True
    torch.testing.assert_close(mapped(tmp_path, content), content, rtol=0, atol=0)


def test_they_are_the_files_own_pages_and_writing_to_them_leaves_it_alone(tmp_path):
    weight = mapped(tmp_path, {"weight": torch.full((9000,), 7, dtype=torch.uint8)})["weight"]
    before = (tmp_path / "record").read_bytes()
    with open(tmp_path / "record", "r+b") as file:
        file.seek(before.index(bytes([7] * 9000)))
        file.write(b"\x09")
    assert weight[0] == 9
    weight.zero_()
    assert bytes([7] * 8999) in (tmp_path / "record").read_bytes()


def test_what_is_not_a_plain_tensor_is_left_to_the_careful_loader(tmp_path):
    assert mapped(tmp_path, {"weight": torch.ones(2).to(torch.float8_e5m2)}) is None
    assert mapped(tmp_path, {"weight": os.getcwd}) is None


def test_a_damaged_weight_is_not_blamed_on_the_device(copy_of):
    folder = copy_of("cnn")
    record, saved = bytearray((folder / "model.etrecord").read_bytes()), members(folder)[WEIGHTS]
    weight = torch.load(io.BytesIO(saved))["stem.weight"].detach().numpy().tobytes()
    with zipfile.ZipFile(folder / "model.etrecord") as archive:
        start = record.index(saved, archive.getinfo(WEIGHTS).header_offset)
    record[start + saved.index(weight) + 2] ^= 0x40
    (folder / "model.etrecord").write_bytes(record)
    with pytest.raises(inspector.InspectorError, match="damaged"):
        inspector.load(folder).diagnose()


def test_a_record_that_is_replaced_while_mapped_is_an_error(copy_of):
    dump = inspector.load(folder := copy_of("cnn"))
    dump.errors()
    rewrite_record(folder, {WEIGHTS: None})
    with pytest.raises(inspector.InspectorError, match="changed since it was loaded"):
        dump.errors(1)

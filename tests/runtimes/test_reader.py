import dump_builder as w
import flatbuffers
import numpy as np
import pandas as pd
import pytest
import torch
from bindings.etdump_generated import ScalarType
from cases import CASES, CORPUS, load

import inspector
from inspector import InspectorError
from inspector.io.flatbuffer import Bytes, Field, MalformedError, StringPool, Tables


def as_written(event):
    if span := event.profileEvent:
        instruction = None if span.chainIndex == -1 else span.instructionId
        texts = (text and text.decode() for text in (span.name, span.delegateDebugIdStr))
        return "profile", instruction, *texts, span.startTime, span.endTime, None
    debug, entry = event.debugEvent, event.debugEvent.debugEntry
    shape = entry.tensor and tuple(entry.tensor.sizes)
    if entry.tensorList:
        shape = [tuple(tensor.sizes) for tensor in entry.tensorList.tensors]
    return "debug", None if debug.chainIndex == 2**64 - 1 else debug.instructionId, None, None, None, None, shape


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case.malformed])
def test_events_are_those_that_the_generated_bindings_read(name):
    path = CORPUS / name / "model.etdp"
    expected = [as_written(event) for block in w.unpack(path).runData for event in block.events]
    events = inspector.load(path).events()[["kind", "instruction", "name", "delegate_id", "start", "end", "shape"]]
    assert list(events.astype(object).where(events.notna(), None).itertuples(index=False, name=None)) == expected


@pytest.mark.parametrize("prefixed", [True, False])
def test_another_writers_layout_reads_the_same(prefixed):
    path = CORPUS / "gpt_xnnpack" / "model.etdp"
    rewritten = inspector.load(w.pack(w.unpack(path), prefixed))
    pd.testing.assert_frame_equal(rewritten.events(), inspector.load(path).events())


def test_events_beyond_one_batch_keep_their_order(monkeypatch):
    whole = load("gpt").events()
    monkeypatch.setattr("inspector.runtimes.executorch.etdump.reader.BATCH", 7)
    pd.testing.assert_frame_equal(load("gpt").events(), whole)


def test_strings_may_be_shared_empty_or_absent_but_may_not_overlap():
    builder = flatbuffers.Builder()
    first, empty, second = map(builder.CreateString, ("first", "", "second"))
    tables = []
    for text in (second, first, 0, empty, second):
        builder.StartObject(1)
        builder.PrependUOffsetTRelativeSlot(0, text, 0)
        tables.append(builder.EndObject())
    builder.Finish(tables[0])
    data = bytes(builder.Output())

    def names(data):
        pool = StringPool()
        codes = Tables(Bytes(data), len(data) - np.array(tables)).strings(Field(0, "u1"), pool)
        return [pool.texts()[code] if code >= 0 else None for code in codes]

    assert names(data) == ["second", "first", None, "", "second"]
    with pytest.raises(MalformedError, match="two strings overlap"):
        names(data.replace(b"\6\0\0\0second", b"\30\0\0\0second"))


def test_every_value_kind():
    pair = w.table("TensorList", tensors=[w.tensor(0, [2], [1]), w.tensor(0, [], [], offset=2)])
    data = w.dump(
        w.block(
            w.value("Null", 0),
            w.value("Int", 0, intValue=w.table("Int", intVal=-(2**62) - 1)),
            w.value("Bool", 0, boolValue=w.table("Bool", boolVal=True)),
            w.value("Float", 0, floatValue=w.table("Float", floatVal=0.5)),
            w.value("Double", 0, doubleValue=w.table("Double", doubleVal=0.1)),
            w.value("String", 0),
            w.value("TensorList", 0, tensorList=pair),
            w.value("Tensor", 0, tensor=w.tensor(6, [0, 3], [3, 1], offset=-1)),
        )
    )
    dump = inspector.load(data, buffer=bytes([7, 8, 9]))
    *scalars, tensors, empty = dump.values(0)
    assert scalars == [None, -(2**62) - 1, True, 0.5, 0.1, None]
    assert [tensor.tolist() for tensor in tensors] == [[7, 8], 9]
    assert empty.shape == (0, 3)
    assert " ".join(dump.events()["value_kind"]) == "null int bool float double string tensor_list tensor"


def test_allocations_and_backend_metadata():
    allocators = [w.table("Allocator", name=name) for name in ("sram", "dram")]
    inside = w.span(None, 1, 2, 0, delegateDebugIdInt=0, delegateDebugMetadata=[0, 255])
    events = inspector.load(w.dump(w.block(w.allocation(2, 2**40), inside, allocators=allocators))).events()
    assert events.loc[0, ["kind", "allocator", "bytes"]].tolist() == ["allocation", "dram", 2**40]
    assert events.loc[1, ["delegate_id", "metadata"]].tolist() == [0, b"\x00\xff"]


STORED_AS = {"qint8": "int8", "quint8": "uint8", "qint32": "int32", "quint4x2": "uint8", "quint2x4": "uint8"}


@pytest.mark.parametrize("name", [name for name in vars(ScalarType) if name.isupper()])
def test_every_element_type_inflates_with_its_strides_from_any_offset(name):
    dtype = getattr(torch, STORED_AS.get(name.lower(), name.lower()))
    raw = torch.arange(6 * dtype.itemsize, dtype=torch.uint8) % (2 if dtype == torch.bool else 100)
    logged = w.value("Tensor", 0, tensor=w.tensor(getattr(ScalarType, name), [2, 3], [1, 2], offset=3))
    (tensor,) = inspector.load(w.dump(w.block(logged)), buffer=b"pad" + bytes(raw.tolist())).values(0)
    assert (tensor.dtype, tensor.shape, tensor.stride()) == (dtype, (2, 3), (1, 2))
    assert torch.equal(tensor.T.view(torch.uint8).flatten(), raw)


def test_changing_a_tensor_changes_neither_the_file_nor_the_next_read(copy_of):
    folder = copy_of("cnn")
    before, dump = (folder / "debug.bin").read_bytes(), inspector.load(folder)
    dump.outputs()[0].zero_()
    assert dump.outputs()[0].sum().item() == pytest.approx(1)
    assert (folder / "debug.bin").read_bytes() == before


def test_strides_that_reach_past_a_tensor_are_refused():
    data = w.dump(w.block(w.value("Tensor", 0, tensor=w.tensor(0, [2, 2], [9, 1]))))
    with pytest.raises(InspectorError, match="outside its own bytes"):
        inspector.load(data, buffer=bytes(64)).values(0)


def test_runs_are_kept_apart_from_each_other_and_from_loading():
    dump = load("many_inputs")
    assert len({tuple(dump.outputs(run)[0].flatten().tolist()) for run in range(3)}) == 3
    assert dump.events().loc[lambda events: events["run"].isna(), "name"].tolist() == [
        "Method::init",
        "Program::load_method",
    ]
    assert dump.runs()["load_time"].notna().tolist() == [True, False, False]


def test_stepping_after_a_load_is_a_run():
    loading = [w.span("Method::init", 1, 5), w.span("Program::load_method", 0, 6)]
    stepping = [*w.kernel(0, "add.out", 11, 13), w.span("Method::step", 10, 14)]
    runs = inspector.load(w.dump(w.block(*loading, *stepping, name="Default"))).runs(unit="ns")
    assert runs[["duration", "load_time", "instructions"]].values.tolist() == [[4, 6, 1]]


def test_values_need_no_record_and_follow_the_branch_taken():
    dump = load("cond")
    torch.testing.assert_close(dump.values(5, run=0)[0], dump.values(3, run=0)[0].flatten().sin())
    with pytest.raises(InspectorError, match="run 1 has no instruction 5"):
        dump.values(5, run=1)

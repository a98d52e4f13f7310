"""One script, run on ExecuTorch's Inspector and on the drop-in."""

import dataclasses
import inspect
import subprocess
import sys

import make_corpus
import pandas as pd
import pytest
import torch
from cases import CORPUS
from executorch.devtools import inspector as theirs
from executorch.devtools.inspector import _inspector_utils as their_metrics
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime

from inspector import compat as ours


def both(name, **options):
    files = {"etdump_path": "model.etdp", "etrecord": "model.etrecord", "debug_buffer_path": "debug.bin"}
    paths = {role: str(CORPUS / name / file) for role, file in files.items()}
    return [side.Inspector(**paths, **options) for side in (ours, theirs)]


METHODS = (
    *("__init__", "to_dataframe", "print_data_tabular", "save_data_to_tsv", "find_total_for_module"),
    *("calculate_numeric_gap", "get_exported_program"),
)


def test_parameters_and_fields_have_the_same_names():
    pairs = [(getattr(ours.Inspector, name), getattr(theirs.Inspector, name)) for name in METHODS]
    pairs += [(ours.compare_results, theirs.compare_results), (ours.calculate_snr, their_metrics.calculate_snr)]
    for pair in pairs:
        assert list(inspect.signature(pair[0]).parameters) == list(inspect.signature(pair[1]).parameters)
    for name in ("Event", "EventBlock"):
        own, other = (
            [field.name for field in dataclasses.fields(getattr(side, name)) if field.name[0] != "_"]
            for side in (ours, theirs)
        )
        assert own == other
    assert {name for name in theirs.__all__ if "vgf" not in name} <= set(ours.__all__)


@pytest.mark.parametrize("name", ["cnn", "cnn_xnnpack", "gpt", "cnn_int8_xnnpack"])
def test_tables_events_and_totals_agree(name):
    own, other = both(name, target_time_scale=theirs.TimeScale.US)
    differing = ["op_types", "stack_traces", "module_hierarchy", "debug_data"]
    frames = own.to_dataframe(), other.to_dataframe()
    assert list(frames[0]) == list(frames[1])
    pd.testing.assert_frame_equal(*(frame.drop(columns=differing) for frame in frames), check_dtype=False)
    for block, their_block in zip(own.event_blocks, other.event_blocks, strict=True):
        torch.testing.assert_close(block.run_output, their_block.run_output, rtol=0, atol=0)
        for event, their_event in zip(block.events, their_block.events, strict=True):
            torch.testing.assert_close(event.debug_data, their_event.debug_data, rtol=0, atol=0)
            if event.name.startswith("native_call") and name == "cnn":
                assert event.debug_handles == their_event.debug_handles
                assert event.module_hierarchy.items() <= their_event.module_hierarchy.items()
    if name == "cnn":
        assert own.find_total_for_module("blocks.0") == pytest.approx(other.find_total_for_module("blocks.0"))


@pytest.mark.parametrize("distance", ["MSE", "L1"])
def test_numeric_gaps_agree(distance):
    own, other = (side.calculate_numeric_gap(distance) for side in both("fault_channel"))
    assert list(own) == list(other)
    gaps = [
        dict(zip(table["runtime_debug_handle"], (gap[0] for gap in table["gap"]), strict=True))
        for table in (own, other)
    ]
    assert len(gaps[1]) > 15
    assert {handle: gaps[0][handle] for handle in gaps[1]} == pytest.approx(gaps[1], rel=1e-4, abs=1e-3)


def test_metric_helpers_agree_up_to_their_rounding():
    torch.manual_seed(0)
    expected, actual = [torch.randn(64), torch.randn(3, 5)], [torch.randn(64), torch.randn(3, 5)]
    for name in ("calculate_mse", "calculate_snr", "calculate_cosine_similarity"):
        own, other = (getattr(side, name)(expected, actual) for side in (ours, their_metrics))
        assert own == pytest.approx(other, abs=0.006)


def test_a_record_in_memory_and_its_program(tmp_path):
    inputs = (torch.randn(2, 8),)
    exported = torch.export.export(make_corpus.mlp().eval(), inputs)
    program = to_edge_transform_and_lower(exported, generate_etrecord=True).to_executorch()
    loaded = Runtime.get().load_program(program.buffer, enable_etdump=True, debug_buffer_size=1 << 20)
    loaded.load_method("forward").execute(inputs)
    dump, buffer = str(tmp_path / "model.etdp"), str(tmp_path / "debug.bin")
    loaded.write_etdump_result_to_file(dump, buffer)
    (record := program.get_etrecord()).update_representative_inputs(inputs)
    record.save(path := str(tmp_path / "model.etrecord"))
    for given in (record, path):
        opened = ours.Inspector(dump, etrecord=given, debug_buffer_path=buffer)
        assert max(gap for (gap,) in opened.calculate_numeric_gap("MSE")["gap"]) < 1e-12
        assert isinstance(opened.get_exported_program(), torch.export.ExportedProgram)
    assert ours.parse_etrecord(path).edge_dialect_program is not None


def test_the_commands_write_the_same_file(tmp_path):
    tables = []
    for module in ("inspector.compat", "executorch.devtools.inspector.inspector_cli"):
        flags = ["--etdump_path", CORPUS / "cnn_xnnpack" / "model.etdp", "--tsv_path", tmp_path / "out.tsv"]
        subprocess.run([sys.executable, "-m", module, *flags], check=True, capture_output=True)
        tables.append(pd.read_csv(tmp_path / "out.tsv", sep="\t"))
    pd.testing.assert_frame_equal(*tables)

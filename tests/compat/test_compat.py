"""The drop-in, where ExecuTorch's Inspector crashes or is wrong. tests/live holds the two side by side."""

import io
import math

import pytest
import torch
from cases import CORPUS, load

import inspector
from inspector import compat
from inspector.compat.command import main


def opened(folder, **options):
    folder = CORPUS / folder
    files = {"etrecord": folder / "model.etrecord", "debug_buffer_path": folder / "debug.bin"}
    return compat.Inspector(etdump_path=folder / "model.etdp", **(files | options))


@pytest.mark.filterwarnings("ignore:.*different outputs", "ignore:.*salvaged")
@pytest.mark.parametrize("name", ["cnn", "channels_last", "many_inputs", "two_methods", "nan", "loop", "half"])
def test_a_blocks_outputs_are_its_first_runs(name):
    block = next(block for block in opened(name).event_blocks if block.name == "Execute")
    expected = torch.load(CORPUS / name / "outputs.pt")[0]
    torch.testing.assert_close(block.run_output, expected, rtol=0, atol=0, equal_nan=True)


def test_runs_of_other_inputs_are_announced():
    with pytest.warns(inspector.InspectorWarning, match="its runs have different outputs"):
        opened("many_inputs")


def test_without_a_buffer_tensors_are_none_and_not_zeros():
    with pytest.warns(inspector.InspectorWarning, match="each logged tensor is None"):
        assert opened("cnn", debug_buffer_path=None).event_blocks[-1].run_output == [None]


def test_the_gap_is_that_of_the_error_table():
    gaps = opened("fault_channel").calculate_numeric_gap("MSE")
    results = load("fault_channel").errors().query("output == 0").drop_duplicates("debug_handle", keep="last")
    assert [gap for (gap,) in gaps["gap"]] == results["mse"].tolist()


def test_a_custom_comparator_sees_its_inspector_and_may_change_the_pairs():
    class Largest(compat.NumericalComparatorBase):
        def preprocessing(self, mapping):
            assert self._inspector is dump
            return {key: (handles, tensor + 1) for key, (handles, tensor) in mapping.items()}

        def element_compare(self, a, b):
            return float((b - a).max())

    dump = opened("cnn")
    gaps = [gap for (gap,) in dump.calculate_numeric_gap(Largest())["gap"]]
    assert gaps == pytest.approx([1] * len(gaps), abs=1e-4)


def test_metrics_are_unrounded_and_keep_a_nan(capsys):
    expected = [torch.ones(4), torch.ones(2), torch.tensor([0], dtype=torch.uint8), 3]
    actual = [torch.ones(4) + 2**-10, torch.tensor([1, math.nan]), torch.tensor([255], dtype=torch.uint8), 3]
    found = compat.compare_results(expected, actual, ["mse", "snr"])
    assert found["mse"] == pytest.approx([2**-20, math.nan, 65025, None], nan_ok=True)
    assert found["snr"][0] == pytest.approx(200 * math.log10(2))
    assert "9.5367432e-07" in capsys.readouterr().out


@pytest.mark.parametrize(("run", "metrics"), [([], None), ([torch.ones(1)], ["psnr"])])
def test_what_cannot_be_compared_is_not_passed_over(run, metrics):
    with pytest.raises(ValueError, match="; "):
        compat.compare_results([torch.ones(1)], run, metrics)


def test_a_modules_total_is_the_profiles():
    profile = load("cnn").profile(module="blocks.1")
    assert opened("cnn").find_total_for_module("blocks.1") == pytest.approx(profile["self_time"].sum(), rel=0.2)
    assert opened("cnn").find_total_for_module("blocks.10") == 0


def test_names_stay_text(copy_of):
    folder = copy_of("cnn")
    dump = (folder / "model.etdp").read_bytes()
    (folder / "model.etdp").write_bytes(dump.replace(b"Method::init", b"=1+1\x1b[2J\t\n.."))
    for write in (compat.Inspector.save_data_to_tsv, compat.Inspector.print_data_tabular):
        write(opened(folder), text := io.StringIO())
        assert "\x1b" not in text.getvalue()
        assert "\t=" not in text.getvalue()
        assert "=1+1" in text.getvalue()


def test_the_command_takes_inspector_clis_flags(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = CORPUS / "release_1_6"
    files = {"etdump_path": "model.etdp", "etrecord_path": "model.etrecord", "debug_buffer_path": "debug.bin"}
    flags = [f"--{flag}={folder / name}" for flag, name in files.items()]
    assert main([*flags, "--target_time_scale", "us", "--tsv_path", "out.tsv", "--compare_results"]) == 0
    assert "avg (us)" in capsys.readouterr().out
    assert {"out.tsv", "snr_output_plot.png", "mse_output_plot.png"} <= {path.name for path in tmp_path.iterdir()}
    assert main([*flags, "--tsv_path", str(folder / "debug.bin")]) == 2
    assert "one of the files being read" in capsys.readouterr().err

"""Files that are bound wrongly, are stale, or change while a dump is open."""

import io
import os

import pytest
import safetensors.torch
import torch
from cases import CORPUS, load, members, rewrite_record

import inspector
from inspector import InspectorError, InspectorWarning


def retrain(folder):
    name, data = next(pair for pair in members(folder).items() if pair[0].endswith("forward_state_dict"))
    weights, _ = torch.load(io.BytesIO(data)), torch.manual_seed(0)
    for weight in (weight.data for weight in weights.values() if weight.is_floating_point() and weight.ndim > 1):
        weight *= 1 + 0.02 * torch.randn_like(weight)
    torch.save(weights, saved := io.BytesIO())
    rewrite_record(folder, {name: saved.getvalue()})


def test_safetensors_inputs_go_in_the_natural_order_of_their_names(copy_of):
    (first, second), named = torch.load(inputs := copy_of("nested") / "inputs.pt")[0]
    inputs.unlink()
    tensors = {"input_10": named["shift"], "input_9": second, "input_2": first}
    safetensors.torch.save_file(tensors, inputs.with_suffix(".safetensors"))
    assert {inspector.load(inputs.parent).diagnose().verdict for _ in range(8)} == {"healthy"}


def test_a_stale_input_and_a_fine_tuned_record_get_a_note(copy_of):
    pair, named = torch.load(inputs := copy_of("nested") / "inputs.pt")[0]
    torch.save((pair, {"shift": torch.tensor([3.0, -1.0, 0.5, 7.0]) + named["shift"] ** 2}), inputs)
    assert "inputs" in " ".join(inspector.load(inputs.parent).diagnose().notes)
    retrain(tuned := copy_of("cnn"))
    assert "checkpoint" in " ".join(inspector.load(tuned).diagnose().notes)


def test_a_record_that_is_saved_again_is_not_read_again(copy_of):
    dump = inspector.load(folder := copy_of("cnn_int8"))
    dump.quantization()
    (folder / "model.etrecord").write_bytes((CORPUS / "loop" / "model.etrecord").read_bytes())
    for question in (dump.suggest_float, dump.errors, dump.diagnose):
        with pytest.raises(InspectorError, match="changed since it was loaded"):
            question()


def test_live_inputs_are_those_at_loading():
    inputs = torch.load(CORPUS / "cnn" / "inputs.pt")[0]
    dump = load("cnn", inputs=inputs)
    inputs[0].zero_()
    assert dump.diagnose().verdict == "healthy"


def test_a_truncated_record_is_called_cut_short(copy_of):
    os.truncate(record := copy_of("cnn") / "model.etrecord", 9000)
    with pytest.warns(InspectorWarning, match="cut short"):
        inspector.load(record.parent).profile()


def test_a_stated_reference_wins_over_a_float_model():
    dump = load("cnn_int8")
    with pytest.warns(InspectorWarning, match="the float model is not used"):
        assert dump.errors(reference="replay", float_model={}).equals(dump.errors())


def test_a_table_of_times_that_ends_inside_a_number_is_refused(tmp_path):
    header = "OP Type,Core Type,Count,Total Time(us),Min Time(us),Avg Time(us),Max Time(us),Ratio(%)\n"
    (path := tmp_path / "op_statistic.csv").write_text(f"{header}Cast,AI_CPU,4,36")
    with pytest.raises(InspectorError, match="cut short in line 2"):
        inspector.load(path)


def test_a_number_that_names_a_module_leads_back_to_it(command, tmp_path):
    model = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Linear(4, 4), torch.nn.Tanh())
    x = torch.randn(2, 4)
    dump = inspector.capture(model, x, tmp_path, on=inspector.targets.eager(), taps=True)
    for name in ("1", "module:1"):
        torch.testing.assert_close(dump.tensor(name), model[:2](x))
        torch.testing.assert_close(dump.reference(name), model[:2](x))
    assert "in module:1" in command("show", tmp_path, "module:1")[1]
    assert "for the module, write module:1" in command("show", tmp_path, "1")[2]

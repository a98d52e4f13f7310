import json
import math
import re
import runpy
import subprocess
import sys

import pytest
import torch
from cases import CORPUS, FIELD, FLOWS, edit_nodes, load
from planting import plant

import inspector
from inspector.render.error_map import error_map

GELU = "aten_gelu_default"


def test_show_lists_the_worst_elements_with_their_inputs(command):
    dump = load("fault_gelu")
    worst, *_ = json.loads(command("show", CORPUS / "fault_gelu", GELU, "--format", "json")[1])
    x = dump.tensor("aten_addmm_default_2").view(1, 8, 32)
    errors = (dump.tensor(GELU) - torch.nn.functional.gelu(x)).abs()
    index = tuple(worst["index"])
    assert errors[index] == errors.max()
    assert (worst["device"], list(worst.values())[-1]) == (dump.tensor(GELU)[index], x[index])


@pytest.mark.parametrize("name", ["fault_channel", "ranking", "nan", "cnn_int8", "scan"])
def test_show_fits_the_terminal_for_every_kind_of_output(name, command):
    for row in load(name).errors().drop_duplicates(["op", "output"]).itertuples():
        for extra in ([], ["--accumulated"]):
            status, out, _ = command("show", CORPUS / name, row.node, "--output-index", row.output, *extra)
            assert status == 0
            assert max(map(len, out.splitlines())) <= 100


def test_show_takes_an_instruction_and_maps_the_wrong_channel(command):
    out = command("show", CORPUS / "fault_channel", 5)[1]
    assert "Channel 5 of 8, actual - expected, in units of 1e-2" in out
    assert "No element is wrong" in command("show", CORPUS / "fault_channel", 6)[1]


@pytest.mark.parametrize(
    ("folder", "name", "node"),
    [
        (CORPUS / "fault_masked", "blocks.0.qkv", "aten_permute_copy_default"),
        (CORPUS / "fault_masked", "blocks", "aten_permute_copy_default"),  # the larger of the two that it holds
        (CORPUS / "fault_masked", "blocks.0.act", GELU),  # it has no fault
        (FLOWS / "linears_from_mm_faulty", "last", "aten_mm_default_1"),
        (FIELD / "overwritten_before_read", "", "submodule_0.aten_sin_default"),
    ],
)
def test_a_module_stands_for_its_fault(folder, name, node):
    assert repr(inspector.load(folder).show(name)).startswith(f"{node}: ")


@pytest.mark.parametrize("name", ["input_layout", "overwritten_before_read", "pass_in_two_steps"])
def test_show_repeats_a_finding_of_another_stage(name):
    dump = inspector.load(FIELD / name)
    finding = dump.diagnose().findings.iloc[0]
    text = " ".join(repr(dump.show(finding["node"])).split())
    assert f"{finding['stage'].upper()} FINDING: {finding['cause']}: {finding['evidence']}" in text
    assert "Sound" not in text


def test_show_of_a_sound_output_points_to_a_faulty_one_beside_it(command, copy_of):
    folder = copy_of("four_outputs_xnnpack")
    last = inspector.load(folder).errors().iloc[-1]
    plant(folder, last["node"], lambda tensor: tensor * 2)
    text = " ".join(command("show", folder, last["instruction"])[1].split())
    arguments = re.search(r"is FAULTY, that of \S+ inspector show PATH (\d+ --output-index \d)", text)[1]
    assert "FAULTY: it adds" in command("show", folder, *arguments.split())[1]


def mapped(actual, expected):
    return error_map(actual, expected, (actual != expected) | actual.double().isnan()).splitlines()


def test_the_map_collapses_clean_items_and_scales_differences():
    expected = torch.arange(36.0).reshape(3, 2, 2, 3)
    actual = expected.clone()
    actual[1, 0, 1] += torch.tensor([0.25, -0.5, math.nan])
    assert mapped(actual, expected) == [
        "1 of 3 batch items have errors: ·x·",
        "",
        "Item 1, channel 0 of 2, actual - expected, in units of 1e-2:",
        "           0   1   2",
        "     0 |   ·   ·   ·",
        "     1 |  25 -50 NaN",
        "Error over the reference's range: mean 0.061%, median 0%, largest 1.4%, smallest 0%",
    ]


def test_the_map_counts_channels_when_all_are_hit():
    actual = torch.zeros(1, 3, 1, 2)
    actual[0, :, 0, 0] = actual[0, 1, 0, 1] = 1
    assert mapped(actual, torch.zeros_like(actual))[3] == "     0 |   3   1"


def test_the_map_shows_flips():
    assert mapped(torch.tensor([True, False, True]), torch.tensor([False, True, True]))[3] == "     0 |   +   -   ·"


@pytest.mark.parametrize("shape", [(), (5000,), (300, 700), (9, 2, 3), (1, 40, 100, 100), (2, 2, 3, 4, 5, 6)])
def test_one_wrong_element_shows_in_any_shape(shape):
    actual = torch.zeros(shape)
    actual.view(-1)[-1] = 7
    lines = mapped(actual, torch.zeros(shape))
    assert lines[-2].endswith(" 70")
    assert max(map(len, lines)) <= 100
    assert len(lines) < 25


def test_a_repro_fails_on_the_device_and_passes_on_the_reference_with_torch_alone(command, tmp_path):
    assert command("repro", CORPUS / "fault_channel", "aten_convolution_default_2", "-o", tmp_path)[0] == 0
    (tmp_path / "conftest.py").write_text("import sys\nsys.modules['inspector'] = None\n")
    result = subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True, text=True)
    assert "1 failed, 1 passed" in result.stdout
    assert "64 of 512 elements are wrong" in result.stdout


def written(command, folder, node, target, *options):
    status, out, _ = command("repro", folder, node, "-o", target, *options)
    assert status == 0
    return runpy.run_path(out.split()[-1])


@pytest.mark.parametrize(
    "name", ["gpt_dynamic_int8", "cnn_int8_xnnpack", "dynamic_shapes", "ranking", "nested_xnnpack", "loop", "kv_cache"]
)
def test_repros_of_sound_outputs_pass(name, command, tmp_path):
    errors = load(name).errors()
    chosen = errors[errors["kind"] == "delegate"] if "xnnpack" in set(errors["backend"].str[:7].str.lower()) else errors
    for index, row in enumerate(chosen.drop_duplicates(["op", "output"]).itertuples()):
        case = written(command, CORPUS / name, row.node, tmp_path / str(index), "--output-index", row.output)
        assert case["CASE"]["device"].shape == row.shape
        case["test_reference"]()
        case["test_kernel"]()


@pytest.mark.filterwarnings("ignore:.* salvaged, since")
@pytest.mark.parametrize(
    "name",
    ["llama_int8_cache", "attention_that_writes_its_cache", "saved_after_to_executorch_dynamic", "complex_results"],
)
def test_repros_pass_for_what_lowering_makes(name, command, tmp_path):
    for index, row in enumerate(inspector.load(FLOWS / name).errors().drop_duplicates("op").itertuples()):
        case = written(command, FLOWS / name, row.node, tmp_path / str(index), "--output-index", row.output)
        case["test_reference"]()
        case["test_kernel"]()


def test_a_delegates_repro_is_its_subgraph(command, copy_of, tmp_path):
    folder, node = copy_of("gpt_dynamic_int8"), "aten_linear_default_8"
    plant(folder, node, lambda x: x * 1.01)
    case = written(command, folder, node, tmp_path / "repro")
    case["test_reference"]()
    with pytest.raises(AssertionError, match="elements are wrong"):
        case["test_kernel"]()


def test_names_stay_text_in_a_repro_and_it_replaces_nothing(command, copy_of, tmp_path):
    folder, name = copy_of("fault_gelu"), '../x"""\'\nraise SystemExit #'
    edit_nodes(folder, lambda nodes: nodes[GELU].update(name=name))
    assert written(command, folder, 46, tmp_path / "repro")["ABOUT"]["node"] == name
    status, _, err = command("repro", folder, 46, "-o", tmp_path / "repro")
    assert (status, "exists already" in err) == (2, True)


def test_the_methods_give_what_the_verbs_do(command, tmp_path):
    dump = inspector.load(CORPUS / "fault_channel")
    closeup = dump.show("blocks.0.conv2")
    printed = command("show", CORPUS / "fault_channel", "blocks.0.conv2")[1]
    assert f"{closeup}\n" == printed.replace("--accumulated", "accumulated=True")
    assert len(closeup.worst(3)) == 3 < len(closeup.worst(0))
    written = dump.repro("blocks.0.conv2", tmp_path / "method")
    command("repro", CORPUS / "fault_channel", "blocks.0.conv2", "-o", tmp_path / "verb")
    test = next(path for path in written if path.suffix == ".py")
    assert test.read_text() == (tmp_path / "verb" / test.name).read_text()

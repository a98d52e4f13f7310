"""Real captures in which a pass moved permutes after the record had its graph, so only the program has what ran."""

import shutil

import pytest
from cases import BUGS, FIELD
from planting import plant

import inspector
from inspector import InspectorError, InspectorWarning

SOUND = ["sound_late_removed_permutes", "sound_late_removed_permutes_of_a_cube", "sound_late_added_permutes_xnnpack"]
FAULTY = [FIELD / "pass_in_two_steps", BUGS / "late_scrambled_constant_of_a_cube"]


@pytest.mark.parametrize("name", SOUND)
def test_after_a_sound_pass_every_kernel_is_placed_and_checked(name):
    dump = inspector.load(BUGS / name)
    assert dump.profile().query("kind == 'kernel'")["node"].notna().all()
    diagnosis = dump.diagnose()
    assert (diagnosis.verdict, len(diagnosis.unchecked), diagnosis.notes) == ("healthy", 0, [])


@pytest.mark.parametrize(
    ("name", "node", "reader"),
    [
        (SOUND[0], "aten_mul_tensor", "aten_cat_default"),
        (SOUND[1], "aten_add_tensor", "aten_clamp_default"),
        (SOUND[2], "aten_erf_default", "permute_copy_at_3"),
    ],
)
def test_a_faulty_kernel_in_the_other_layout_is_the_one_blamed(name, node, reader, tmp_path):
    """Its reader ran on the tensor from before the fault was planted, so that is wrong too."""
    dump = plant(shutil.copytree(BUGS / name, tmp_path / name), node, lambda tensor: tensor * 1.1)
    assert dump.diagnose().findings[["stage", "node"]].values.tolist() == [["kernel", node], ["kernel", reader]]


@pytest.mark.parametrize("folder", FAULTY, ids=lambda folder: folder.name)
def test_a_faulty_pass_is_placed_where_the_graphs_part(folder):
    findings = inspector.load(folder).diagnose().findings
    assert findings[["stage", "cause", "node"]].values.tolist() == [["export", "transform pass", "aten_add_tensor"]]
    assert "after the graph was recorded" in findings["remedy"][0]


@pytest.mark.parametrize("folder", [*FAULTY, *(BUGS / name for name in SOUND)], ids=lambda folder: folder.name)
def test_without_the_program_it_says_what_is_not_known(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy", ignore=shutil.ignore_patterns("*.pte"))
    doubt = r"Either a pass moved permutes .* or this is another model's record; give the \.pte file"
    with pytest.warns(InspectorWarning, match=doubt):
        inspector.load(copy).profile()
    with pytest.raises(InspectorError, match=doubt):
        inspector.load(copy).diagnose()


def test_a_record_of_other_sizes_is_still_refused():
    with pytest.raises(InspectorError, match="not the record of run 0"):
        inspector.load(BUGS / SOUND[1], record=BUGS / SOUND[0] / "model.etrecord").diagnose()

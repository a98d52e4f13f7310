"""Damaged files end in a result or an InspectorError, and what a later release adds costs only its own rows."""

import json
import random
import warnings

import dump_builder
import pytest
import targets
from cases import CORPUS, GRAPH, edit_nodes, members, rewrite_record

import inspector


def flipped(data, seed, spare=0):
    chance, damaged = random.Random(seed), bytearray(data)
    for _ in range(chance.choice((1, 1, 2, 8))):
        damaged[chance.randrange(spare, len(data))] ^= 1 << chance.randrange(8)
    return bytes(damaged)


@pytest.mark.parametrize("case", ["half", "four_outputs_xnnpack"])
def test_every_truncation_of_a_dump(case):
    whole = targets.read(case, "model.etdp")
    assert not any(targets.question(whole[:size]) for size in range(len(whole)))
    # With a size prefix that agrees, only the offsets can tell.
    restated = [(size - 4).to_bytes(4, "little") + whole[4:size] for size in range(4, len(whole) + 1)]
    opened = [targets.question(data, deeply=False) for data in restated]
    assert opened[-1]
    assert not any(opened[: len(whole) // 2])


@pytest.mark.parametrize("case", ["half", "loop", "four_outputs_xnnpack"])
def test_a_thousand_flipped_dumps(case):
    whole = targets.read(case, "model.etdp")
    assert {targets.question(flipped(whole, seed), deeply=False) for seed in range(1000)} == {True, False}


@pytest.mark.parametrize("target", ["dump", "record", "program", "log"])
def test_flipped_files_through_every_question(target):
    seeds = targets.seeds(target)
    damaged = (flipped(seeds[seed % len(seeds)].ljust(4), seed, spare=3) for seed in range(150))
    assert set(map(getattr(targets, target), damaged)) == {True, False}


def test_a_graph_that_returns_what_nothing_makes_is_refused(copy_of):
    folder = copy_of("cnn")
    edit_nodes(folder, lambda nodes: list(nodes.values())[-1].update(outputs=[{"as_int": 2}]))
    with pytest.raises(inspector.InspectorError, match="which nothing makes"), warnings.catch_warnings(action="ignore"):
        inspector.load(folder).errors()


def test_an_unknown_event_kind_and_field_cost_nothing_else(monkeypatch):
    def start_longer_event(builder):
        builder.StartObject(4)
        builder.PrependInt32Slot(3, 7, 0)

    root = dump_builder.unpack(CORPUS / "cnn" / "model.etdp")
    root.runData[-1].events.insert(0, dump_builder.table("Event"))
    monkeypatch.setattr(dump_builder.wire, "EventStart", start_longer_event)
    with pytest.warns(inspector.InspectorWarning, match="1 events are of a kind that we do not know"):
        later = inspector.load(dump_builder.pack(root))
    assert later.events()["kind"].value_counts()["unknown"] == 1
    assert later.profile().equals(inspector.load(CORPUS / "cnn" / "model.etdp").profile())


def test_an_unknown_argument_kind_costs_one_row(copy_of):
    def edit(nodes):
        nodes["aten_mean_dim"]["inputs"][1]["arg"] = {"as_later": [1]}
        nodes["aten_mean_dim"]["later_field"] = {}

    edit_nodes(folder := copy_of("cnn"), edit)
    errors = inspector.load(folder).errors().set_index("node")
    assert "argument of kind as_later" in errors.loc["aten_mean_dim", "status"]
    assert set(errors.drop("aten_mean_dim")["status"]) == {"compared"}


@pytest.mark.filterwarnings("ignore:.*salvaged")
@pytest.mark.parametrize("name", ["dynamic_shapes", "dynamic_shapes_float16"])
def test_a_shape_expression_is_never_run(name, copy_of, tmp_path):
    folder, witness = copy_of(name), tmp_path / "ran"
    program = json.loads(members(folder)[GRAPH])
    expressions = [holder for holder, key in targets.places(program) if key == "expr_str"]
    for holder in expressions:
        holder["expr_str"] = f"open({str(witness)!r}, 'w').close() or 9**9**9"
    rewrite_record(folder, {GRAPH: json.dumps(program).encode()})
    assert expressions
    assert targets.question(folder)
    assert not witness.exists()


@pytest.mark.filterwarnings("ignore:.*does not account")
@pytest.mark.parametrize("target", ["torch.ops.aten.save.default", "torch.save", "builtins.open", "os.mkdir"])
def test_an_operators_name_reaches_no_file(target, copy_of, tmp_path):
    folder, witness = copy_of("four_outputs_xnnpack"), tmp_path / "ran"

    def edit(nodes):
        path = {"arg": {"as_string": str(witness)}, "name": "filename" if "aten" in target else ""}
        node = next(iter(nodes.values()))
        node.update(target=target, inputs=[node["inputs"][0] | {"name": "item"}, path] if "save" in target else [path])

    edit_nodes(folder, edit)
    assert inspector.load(folder).errors()["status"].str.startswith("no reference for").any()
    assert not witness.exists()

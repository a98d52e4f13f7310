"""Traces that we make ourselves: nothing can be mixed up, and a tensor of the wrong form is the target's fault."""

import math
from dataclasses import replace

import pytest
import torch
from graphs import OwnRecording, cond, loop, node, normal, own_trace, stored

import inspector
from inspector.dump import Dump
from inspector.exceptions import InspectorError
from inspector.ir.finding import EXPORT, FAILURE, Finding, Place
from inspector.ir.graph import Graph, Origin, TorchName
from inspector.render.diagnosis import diagnosis_card, diagnosis_text
from inspector.session import Session

X = normal(4, 16)
WEIGHTS = {f"w{index}": normal(16, 16, seed=index + 1) / 4 for index in range(6)}
EXPERIMENT = Finding(EXPORT, Place(origin=Origin("block.0")), "changed by export", "it differs", "rewrite it")


def linear(index, source):
    return node(f"h{index}", "linear.default", module=f"block.{index}", input=source, weight=f"w{index}")


def stack(depth=3, **options):
    nodes = [linear(index, f"h{index - 1}" if index else "x") for index in range(depth)]
    return own_trace(nodes, {"x": X}, WEIGHTS, **options)


def findings_of(*traces, **options):
    return Session(OwnRecording(*traces)).findings(**options)


def found(findings, *columns):
    return findings.table[list(columns or ("stage", "module", "cause"))].values.tolist()


def titles(findings):
    return [entry.title for entry in diagnosis_card(findings).entries]


def noisy(tensor):
    return tensor + normal(*tensor.shape, seed=9)


def test_a_sound_target_is_healthy():
    assert findings_of(stack()).verdict == "healthy"


# Nothing can have been mixed up


def test_a_kernel_that_is_wrong_in_every_layer_is_blamed_in_every_layer():
    trace = stack(6, faults={f"h{index}": noisy for index in range(6)})
    findings = findings_of(trace)
    assert (found(findings, "module"), findings.notes) == ([[f"block.{index}"] for index in range(6)], [])
    assert findings_of(replace(trace, is_own=False)).verdict == "inconclusive"


def test_no_memory_is_blamed():
    nodes = [
        node("a", "tanh.default", module="a", self="x"),
        node("b", "exp.default", module="b", self="x"),
        node("c", "sin.default", module="c", self="a"),
    ]
    trace = own_trace(nodes, {"x": X}, faults={"c": lambda _: X.exp().sin()}, results=["b", "c"])
    assert found(findings_of(trace), "stage", "module") == [["kernel", "c"]]
    assert found(findings_of(replace(trace, is_own=False)), "stage") == [["memory"]]


def test_no_record_is_mentioned():
    nodes = [node("a", "exp.default", module="a", self="w0"), node("y", "mm.default", self="x", mat2="a")]
    findings = findings_of(own_trace(nodes, {"x": X}, WEIGHTS, faults={"a": noisy}))
    assert "record" not in diagnosis_text(findings)
    assert findings.table["remedy"][0].startswith("check that the target reads this layer's weights and arguments")


def test_a_misread_input_is_still_found():
    trace = stack(faults={"h0": lambda tensor: tensor * 255})
    assert found(findings_of(trace), "stage", "cause") == [["input", "normalisation"]]


def test_a_buffer_that_started_as_zeros_is_still_found():
    nodes = [node("y", "add.Tensor", self="x", other="total")]
    trace = own_trace(nodes, {"x": X}, {"total": normal(4, 16, seed=1)}, faults={"y": lambda _: X})
    trace = replace(trace, graph=replace(trace.graph, writes={"total": "y"}))
    assert found(findings_of(trace), "cause") == [["unset state"]]


# What experiments on the live model showed


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"observations": [], "outputs": []},
        {"observations": [], "outputs": [], "graph": Graph()},
        {"complete": False, "outputs": []},
        {"complete": False, "observations": [], "outputs": []},
    ],
)
def test_a_trace_brings_its_own_findings_and_gaps(changes):
    findings = findings_of(replace(stack(), findings=(EXPERIMENT,), unchecked=("a cache is hidden",), **changes))
    assert found(findings).count(["export", "block.0", "changed by export"]) == 1
    assert titles(findings)[0] == "1. export, in block.0"
    assert findings.unchecked["reason"].tolist().count("a cache is hidden") == 1


def test_a_failure_that_is_explained_gets_no_second_finding():
    hang = Finding(FAILURE, Place(), "time limit", "it hung", "wait")
    findings = findings_of(replace(stack(), complete=False, observations=[], outputs=[], findings=(hang,)))
    assert found(findings, "cause") == [["time limit"]]
    assert findings.unchecked["reason"].tolist() == ["it stopped before its end"]


@pytest.mark.parametrize(("own", "cause"), [((), "stored outputs"), ((EXPERIMENT,), "changed by export")])
def test_stored_outputs_are_checked_only_if_nothing_else_is_wrong(own, cause):
    recording = OwnRecording(replace(stack(), findings=own), stored_outputs=[X])
    assert found(Session(recording).findings(), "cause") == [[cause]]


def test_what_could_not_be_seen_keeps_a_run_from_being_healthy():
    findings = findings_of(replace(stack(), unchecked=("a cache is hidden",)))
    assert (findings.verdict, findings.gaps) == ("inconclusive", 1)


@pytest.mark.parametrize(
    ("bound", "allowed", "verdict"),
    [(0.02, None, "healthy"), (0.005, None, "faulty"), (0.02, 0.005, "faulty"), (0.005, 0.02, "healthy")],
)
def test_a_measured_bound_holds_unless_the_user_states_one(bound, allowed, verdict):
    trace = replace(stack(faults={"h1": lambda tensor: tensor * 1.01}), bounds={"h1": bound})
    assert findings_of(trace, allowed=allowed).verdict == verdict


# Wrong types and shapes

MISSHAPINGS = [
    (torch.Tensor.double, "wrong type", "float64[4, 16]"),
    (torch.Tensor.long, "wrong type", "int64[4, 16]"),
    (lambda tensor: (tensor * math.nan).half(), "wrong type", "float16[4, 16]"),
    (lambda tensor: tensor[:2], "wrong shape", "float32[2, 16]"),
    (lambda tensor: tensor[:0], "wrong shape", "float32[0, 16]"),
    (lambda tensor: tensor[None] * math.inf, "wrong shape", "float32[1, 4, 16]"),
]


def pointwise_chain(**options):
    steps = [("a", "tanh.default", "x"), ("b", "sin.default", "a"), ("c", "exp.default", "b")]
    return own_trace([node(name, op, module=name, self=read) for name, op, read in steps], {"x": X}, **options)


@pytest.mark.parametrize(("change", "cause", "form"), MISSHAPINGS)
def test_a_wrong_form_is_one_finding_and_what_follows_from_it_is_unchecked(change, cause, form):
    findings = findings_of(pointwise_chain(faults={"b": change}))
    evidence = f"it is {form}, and the model's is float32[4, 16]"
    assert found(findings, "stage", "module", "cause", "evidence") == [["output", "b", cause, evidence]]
    assert findings.unchecked[["node", "reason"]].values.tolist() == [
        ["c", "it follows from a tensor of the wrong type or shape"]
    ]


@pytest.mark.parametrize("at", ["b", "c"])
@pytest.mark.parametrize(("change", "cause", "form"), MISSHAPINGS)
def test_every_view_survives_a_wrong_form(at, change, cause, form):
    runs = [pointwise_chain(faults={"a": noisy, at: change}), pointwise_chain()]
    dump = Dump(Session(OwnRecording(*runs)))
    diagnosis = dump.diagnose()
    assert diagnosis.findings["cause"].tolist()[1:] == [cause]
    assert dump.errors().set_index("node").loc[at, "status"].startswith(cause.removeprefix("wrong "))
    assert cause in repr(diagnosis)
    assert inspector.report(dump)
    assert len(dump.output_errors()) == 1
    with pytest.raises(InspectorError, match="and the model's is float32"):
        dump.show(at)


def test_a_dynamic_size_is_held_to_the_references():
    trace = stack(1, faults={"h0": lambda tensor: tensor[:3]})
    trace.graph.specs["h0"] = replace(trace.graph.specs["h0"], shape=("s0", 16))
    assert found(findings_of(trace), "evidence") == [["it is float32[3, 16], and the model's is float32[4, 16]"]]


def test_a_scalar_may_come_as_one_element():
    nodes = [node("total", "sum.default", self="x"), node("y", "mul.Tensor", self="x", other="total")]
    dump = Dump(Session(OwnRecording(own_trace(nodes, {"x": X}, faults={"total": torch.Tensor.flatten}))))
    assert (dump.diagnose().verdict, set(dump.errors()["status"])) == ("healthy", {"compared"})


def test_a_wrong_form_behind_many_layers_is_placed_at_their_common_module():
    findings = findings_of(stack(5, taps=["h4"], faults={"h4": torch.Tensor.double}))
    assert titles(findings) == ["1. output, at target delegate in block (instruction 0)"]


@pytest.mark.parametrize("taps", [["h0", "h1"], ["h0"]])
@pytest.mark.parametrize(("name", "module"), [("x", ""), ("w0", ""), ("h1", "block.1")])
@pytest.mark.parametrize(
    ("change", "cause"),
    [(torch.clone, None), (torch.Tensor.double, "wrong type"), (torch.flatten, "wrong shape"), (noisy, "wrong values")],
)
def test_an_output_that_is_a_copy_is_checked(taps, name, module, change, cause):
    trace = stack(2, taps=taps, results=["h1", name])
    trace.outputs[1] = stored(change(trace.outputs[1].read()))
    findings = findings_of(trace)
    assert found(findings) == ([["output", module, cause]] if cause else [])
    assert findings.verdict == ("faulty" if cause else "healthy")
    assert diagnosis_text(findings)


@pytest.mark.parametrize(
    ("change", "causes"),
    [(torch.Tensor.long, ["wrong type"]), (torch.flatten, ["wrong shape"]), (lambda x: x.nextafter(x * 2), [])],
)
def test_a_tap_on_quantized_values_is_held_to_its_form_and_to_rounding(change, causes):
    grid = {"scale": 0.05, "zero_point": 0, "quant_min": -128, "quant_max": 127, "dtype": TorchName("int8")}
    nodes = [
        node("q", "quantized_decomposed.quantize_per_tensor.default", input="x", **grid),
        node("tap", "quantized_decomposed.dequantize_per_tensor.default", input="q", **grid),
        node("d", "quantized_decomposed.dequantize_per_tensor.default", input="q", **grid),
        node("y", "tanh.default", self="d"),
    ]
    findings = findings_of(own_trace(nodes, {"x": X}, taps=["tap", "y"], faults={"tap": change}, results=["y", "tap"]))
    assert findings.table["cause"].tolist() == causes


def test_a_target_that_computes_in_float16_may_return_its_input_rounded():
    trace = stack(1, results=["h0", "x"], backend="torch in float16")
    trace.outputs[1] = stored(X.half().float())
    assert findings_of(trace).verdict == "healthy"


# Control flow


def branching(x, **options):
    """The first branch is taken if `x` sums to more than 0."""
    then = [node("p", "linear.default", module="yes", input="then.x", weight="then.w0")]
    otherwise = [node("q", "linear.default", module="no", input="else.x", weight="else.w1")]
    nodes = [
        node("total", "sum.default", self="x"),
        node("positive", "gt.Scalar", self="total", other=0),
        cond("chosen", "positive", then, otherwise, ["x", "w0", "w1"]),
        node("y", "relu.default", self="chosen"),
    ]
    return own_trace(nodes, {"x": x}, WEIGHTS, **options)


def rounded_otherwise(tensor):
    return tensor * (1 + 2e-7 * normal(*tensor.shape))


@pytest.mark.parametrize("taps", [["chosen", "y"], ["y"], []])
@pytest.mark.parametrize(("x", "module"), [(X.abs(), "yes"), (-X.abs(), "no")])
def test_a_branch_is_judged_by_the_nodes_that_ran(taps, x, module):
    sound = findings_of(branching(x, taps=taps, faults={"chosen": rounded_otherwise}))
    assert (sound.verdict, len(sound.unchecked)) == ("healthy", 0)
    assert 0 < sound.widest_bound["allowed"] < 1e-4

    faulty = findings_of(branching(x, taps=taps, faults={"chosen": lambda tensor: tensor * 1.1}))
    assert found(faulty, "stage", "op", "module") == [["kernel", "aten.linear.default", module]]
    assert faulty.culprits["layers"].tolist() == [[module]]
    assert faulty.culprits["impact"][0] == pytest.approx(1, abs=1e-3)


def test_a_nan_from_a_branch_is_followed_to_it():
    findings = findings_of(branching(X.abs(), faults={"chosen": lambda tensor: tensor * math.nan}))
    assert findings.first_nonfinite["node"] == "chosen"


@pytest.mark.parametrize("carried", [None, "first"])
@pytest.mark.parametrize(("fault", "layers"), [(rounded_otherwise, []), (noisy, [["cell"]])])
def test_a_loop_is_judged_as_a_whole(carried, fault, layers):
    body = [node("step", "linear.default", module="cell", input="body.x", weight="body.w0")]
    if carried:
        body.append(node("next", "add.Tensor", module="cell", self="step", other="body.first"))
    nodes = [loop("y", body, "x", ["w0"], carried)]
    findings = findings_of(own_trace(nodes, {"x": X, "first": X[0]}, WEIGHTS, faults={"y": fault}))
    assert (findings.verdict, findings.culprits["layers"].tolist()) == ("faulty" if layers else "healthy", layers)


# A fault that is not narrowed


def test_a_wide_culprit_names_its_module_and_is_sent_to_locate_until_that_has_searched():
    trace = stack(5, taps=["h4"], faults={"h4": noisy})
    before, after = findings_of(trace), findings_of(trace, searched=True)
    assert titles(before) == ["1. target delegate in block (instruction 0), with 5 suspect layers"]
    assert "inspector.locate" in before.table["remedy"][0]
    assert after.table["remedy"][0].endswith("the test that repro writes")
    assert [findings.rows["points_to_repro"][0] for findings in (before, after)] == [False, True]

"""What `locate` promises, on generated models, calls and faults. `make properties` tries many more, with a new seed."""

import os

import torch
from generated import EXPORTABLE, Branching, Deciding, cases, faults, snapshot
from hypothesis import HealthCheck, Phase, assume, given, settings
from hypothesis import strategies as st

import inspector
from inspector.targets import compiled, eager

EXAMPLES = int(os.environ.get("EXAMPLES", 0))
generated = settings(
    max_examples=EXAMPLES or 10,
    derandomize=not EXAMPLES,
    deadline=None,
    database=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)

SOUND = {
    "eager": eager(),
    "the program's module": lambda program: program.module(),
    "dynamo": compiled(backend="eager"),
}
ANY_MODEL = cases((*EXPORTABLE, Deciding, Deciding))


def located(case, target):
    model, inputs = case.model(), case.inputs()
    tensors, attributes = snapshot(model, inputs)
    diagnosis = inspector.locate(model, inputs, on=target)
    after = snapshot(model, inputs)
    torch.testing.assert_close(after[0], tensors, rtol=0, atol=0)
    assert after[1] == attributes
    return diagnosis


def assert_names_only(diagnosis, layers):
    assert diagnosis.verdict == "faulty", diagnosis
    assert set(diagnosis.findings["module"]) == set(layers), diagnosis
    assert all(layer in repr(diagnosis) for layer in layers)


@generated
@given(cases(), st.sampled_from(list(SOUND)))
def test_a_target_that_equals_eager_is_healthy(case, target):
    diagnosis = located(case, SOUND[target])
    assert diagnosis.verdict == "healthy", diagnosis


@generated
@given(ANY_MODEL, st.sampled_from([torch.float16, torch.bfloat16]))
def test_a_narrow_type_is_healthy_just_when_its_plain_run_is_near(case, dtype):
    error = case.plain_error(case.model().to(dtype), dtype)
    assume(error < 0.01 or error > 0.1)
    diagnosis = located(case, eager(dtype=dtype))
    assert diagnosis.verdict == ("healthy" if error < 0.01 else "faulty"), (error, diagnosis)


@generated
@given(cases(), faults(), st.sampled_from(list(SOUND)[:2]))
def test_a_wrong_output_is_never_healthy_and_its_layers_are_named(case, fault, target):
    assume(case.plain_error(fault.in_model(case)) > 1e-3)
    assert_names_only(located(case, fault.in_target(case, SOUND[target])), fault.layers(case))


@generated
@given(ANY_MODEL, faults())
def test_a_compilers_fault_is_named_with_or_without_an_export(case, fault):
    assume(case.plain_error(fault.in_model(case)) > 1e-3)
    layers = fault.layers(case)
    if Deciding in case.blocks:  # without an export, nothing can be seen inside a cond
        branching = [f"blocks.{index}" for index, block in enumerate(case.blocks) if block is Branching]
        layers = [block if (block := layer.removesuffix(".layer")) in branching else layer for layer in layers]
    assert_names_only(located(case, compiled(backend=fault.in_compiler(case))), layers)

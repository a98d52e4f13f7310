import collections
import copy
import dataclasses
import logging
import runpy
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import inspector
from inspector import InspectorError, InspectorWarning, Validations, validate
from inspector.comparing import validation

X = torch.linspace(-2, 2, 12).reshape(3, 4)
BROKEN = True


@validate(torch.relu)
def relu(x):
    return x.clamp(min=0.1 if BROKEN else 0)


@pytest.fixture
def calls():
    with Validations() as registry:
        yield registry


def test_a_call_is_recorded_under_its_callers_line(calls):
    assert torch.equal(relu(X), X.clamp(min=0.1))
    (row,) = calls.to_frame().to_dict("records")
    assert (row["name"], row["shapes"], row["passed"], row["mismatches"]) == ("relu", "float32[3, 4]", False, 6)
    line = test_a_call_is_recorded_under_its_callers_line.__code__.co_firstlineno + 1
    assert row["caller"] == f"{__file__}:{line}"
    assert not calls.passed
    assert max(map(len, str(calls).splitlines())) <= 100


def test_a_method_with_mappers_and_several_outputs(calls):
    class Scaler:
        factor = 3

        @validate(
            lambda x, factor: {"scaled": x * factor, "top": x.max()},
            map_inputs=lambda self, x: (x.T, self.factor),
            map_output=lambda out: (out[0].T, out[1]),
            map_reference=lambda out: (out["scaled"], out["top"]),
        )
        def apply(self, x):
            return x * self.factor, x.max()

    assert torch.equal(Scaler().apply(X)[0], X * 3)
    assert calls.passed


def test_inputs_are_safe_from_both_sides(calls):
    given = X.clone()
    validate(lambda x: x.mul_(2))(lambda x: x.add_(x))(given)
    assert calls.passed
    assert torch.equal(given, X * 2)


def test_switches(calls, monkeypatch):
    assert validate(torch.relu, enabled=False)(torch.tanh) is torch.tanh
    monkeypatch.setattr(Validations, "enabled", False)
    relu(X)
    assert (len(calls), calls.passed) == (0, False)
    monkeypatch.setenv("INSPECTOR_VALIDATE", "0")
    assert validate(torch.relu)(torch.tanh) is torch.tanh


def fail(*_):
    raise ValueError("no")


@pytest.mark.parametrize("where", ["reference_fn", "map_inputs", "map_output", "map_reference", "at_least"])
def test_errors_around_the_function_are_recorded_or_raised(where, calls):
    options = {"reference_fn": torch.relu, where: {fail: 1} if where == "at_least" else fail}
    assert torch.equal(validate(**options)(torch.relu)(X), X.relu())
    assert calls.to_frame()[["error", "passed"]].values.tolist() == [["ValueError: no", pd.NA]]
    assert calls.report()[["pass_rate", "errors"]].values.tolist() == [[0, 1]]
    with pytest.raises(ValueError, match="no"):
        validate(**options, on_error="raise")(torch.relu)(X)


def test_the_functions_own_error_and_a_failure_on_request_are_raised(calls):
    with pytest.raises(ValueError, match="no"):
        validate(torch.relu)(fail)(X)
    with pytest.raises(AssertionError, match="It would pass with"):
        validate(torch.relu, raise_on_failure=True)(torch.tanh)(X)
    assert len(calls) == 1


def test_the_reference_is_returned_in_the_implementations_form(calls):
    checked = validate(lambda x: [x.double().relu(), x.sum()], return_reference=True)(
        lambda x: (x.half(), x.numpy().sum())
    )
    tensor, total = checked(X)
    assert (tensor.dtype, type(total)) == (torch.float16, np.float32)
    assert torch.equal(tensor, X.relu().half())


class Remote:
    """Stands for another library's tensor, on a device that must be waited for."""

    def __init__(self, tensor):
        self.tensor, self.shape = tensor, tensor.shape


def test_a_foreign_tensor_goes_to_the_host_or_stays_and_is_waited_for(calls):
    waits, seen = [], []
    inspector.extend.register_tensor(
        Remote, lambda remote: remote.tensor, from_torch=lambda tensor, _: Remote(tensor), synchronize=waits.append
    )
    for place in ("host", "device"):
        checked = validate(lambda x: seen.append(type(x)) or x, reference_on=place, return_reference=True)(lambda x: x)
        assert isinstance(checked(Remote(X)), Remote)
    assert (seen, len(waits), calls.passed) == ([torch.Tensor, Remote], 2 + 4, True)


def test_times_leave_out_warm_up_and_the_validation_of_inner_calls(calls, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(validation.time, "perf_counter", lambda: clock[0])

    def taking(*durations):
        remaining = list(durations)

        def work(x):
            clock[0] += remaining.pop(0) / 1e3
            return x

        return work

    inner = validate(taking(50, 8, 12, 70), name="inner")(taking(90, 1, 3, 40))
    outer = validate(lambda x: x, name="outer")(lambda x: inner(x))
    for x in (X, X, X, X[0]):
        outer(x)
    report = calls.report().set_index("name")
    assert report.loc["inner", ["calls", "time_ms", "reference_ms", "speedup"]].tolist() == pytest.approx([4, 2, 10, 5])
    assert report.loc["outer", "time_ms"] == pytest.approx(2)
    best = calls.best_times().query("name == 'inner'")
    assert dict(zip(best["shapes"], best["time_ms"], strict=True)) == pytest.approx(
        {"float32[3, 4]": 1, "float32[4]": 40}
    )


def test_threads_share_the_main_scope_unless_they_open_their_own():
    before, together = len(Validations.default), threading.Barrier(2)

    def alone(count):
        with Validations() as own:
            together.wait()
            for _ in range(count):
                relu(X)
        return len(own)

    with Validations() as shared, ThreadPoolExecutor(4) as pool:
        list(pool.map(relu, [X] * 60))
        assert list(pool.map(alone, [5, 9])) == [5, 9]
    assert shared.to_frame()["call"].tolist() == list(range(60))
    relu(X)
    assert len(Validations.default) == before + 1


def test_each_submodule_against_its_twin(calls, tmp_path):
    torch.manual_seed(0)
    reference = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True)), nn.Linear(4, 2))
    model = copy.deepcopy(reference).half().append(nn.Identity())
    model[1][0].bias.data += 1
    with (
        pytest.warns(InspectorWarning, match="no twin"),
        validate(reference, return_reference=True, rel_l2=0.01).submodules(model),
    ):
        model(X.half())
    assert calls.report().set_index("name")["pass_rate"].to_dict() == {"0": 1, "1.0": 0, "1.1": 1, "1": 1, "2": 1}
    model(X.half())
    assert len(calls) == 5
    calls.to_csv(tmp_path / "calls.csv")
    assert pd.read_csv(tmp_path / "calls.csv")["rel_l2"].tolist() == pytest.approx(calls.to_frame()["rel_l2"].tolist())


def test_a_failed_call_becomes_a_test_that_passes_once_the_function_is_mended(calls, tmp_path, monkeypatch):
    with pytest.raises(InspectorError, match="none was kept"):
        calls.write_test(tmp_path)
    relu(X).zero_()
    case = runpy.run_path(calls.write_test(tmp_path))
    assert torch.equal(case["CASE"]["output"], X.clamp(min=0.1))
    with pytest.raises(AssertionError, match="6 of 12 elements"):
        case["test_call"]()
    monkeypatch.setitem(globals(), "BROKEN", False)
    case["test_call"]()


def test_a_call_that_cannot_be_made_again_keeps_its_output(calls, tmp_path, command):
    validate(lambda x, _: (x, {"b": x}))(lambda x, _: (x, {"b": x + 1}))(X.numpy(), object())
    with pytest.raises(AssertionError, match=r"1\.b"):
        runpy.run_path(calls.write_test(tmp_path))["test_call"]()
    assert command("compare", *tmp_path.glob("*.pt"))[0] == 1


@pytest.mark.parametrize(("offset", "passed"), [(0, True), (1, False)])
def test_a_kernel_that_returns_nothing_is_judged_by_what_it_writes(offset, passed, calls):
    def kernel(x, out):
        out.copy_(x + offset)

    validate(lambda x, out: out.copy_(x) is None or None)(kernel)(X, torch.empty_like(X))
    assert calls.passed == passed


def test_a_float_reference_is_rounded_and_saturated_into_an_integer_output(calls):
    checked = validate(lambda x: x, return_reference=True)(lambda x: x.to(torch.int8))
    assert checked(torch.tensor([1.9, 200, -300])).tolist() == [2, 127, -128]


def test_the_references_copies_keep_their_strides(calls):
    validate(lambda x: x.stride())(lambda x: x.stride())(X[:, ::2])
    assert calls.passed


class Batch(dict):
    pass


@pytest.mark.parametrize(
    "holder", [Batch, collections.UserDict, types.SimpleNamespace, dataclasses.make_dataclass("Held", ["x"])]
)
def test_the_reference_never_touches_the_callers_tensors(holder):
    def scaling(factor):
        return lambda held: (held["x"] if hasattr(held, "keys") else held.x).mul_(factor)

    with inspector.Validations() as calls:
        result = inspector.validate(scaling(2))(scaling(3))(holder(x=torch.ones(2)))
    assert (calls.passed, result.tolist()) == (False, [3, 3])


@pytest.mark.parametrize("second", [lambda x: x, lambda x: x[:1]], ids=["the same", "a view"])
def test_arguments_that_share_memory_do_so_for_the_reference_too(second):
    def add(a, b):
        return a.add_(1) + b

    x = torch.ones(2)
    with inspector.Validations() as calls:
        inspector.validate(add)(add)(x, second(x))
    assert calls.passed


def with_total(holder):
    holder.total = torch.zeros(2)
    return holder


def with_buffer():
    module = nn.Module()
    module.register_buffer("total", torch.zeros(2))
    return module


class Plain:
    def itself(self):
        return self


HOLDERS = {
    "a module": (with_buffer, lambda held: held.total),
    "TorchScript": (lambda: torch.jit.script(with_buffer()), lambda held: held.total),
    "an object": (lambda: with_total(Plain()), lambda held: held.total),
    "a module in an object": (lambda: types.SimpleNamespace(inner=with_buffer()), lambda held: held.inner.total),
    "an array": (lambda: types.SimpleNamespace(total=np.zeros(2)), lambda held: held.total),
}


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("returns", [True, False])
@pytest.mark.parametrize("as_self", [True, False])
@pytest.mark.parametrize("step", [1, -5])
@pytest.mark.parametrize("holder", HOLDERS)
def test_state_is_the_functions_alone(holder, step, as_self, returns, calls):
    make, total_of = HOLDERS[holder]

    def add(held, amount):
        total = total_of(held)
        total += amount
        return total if returns else None

    function = (lambda self: add(self, step)) if as_self else (lambda held: add(held, step))
    checked, held = validate(lambda held: add(held, 1))(function), make()
    checked(held)
    checked(held)
    assert calls.to_frame()["passed"].tolist() == [step == 1] * 2
    assert total_of(held).tolist() == [2 * step] * 2


@dataclasses.dataclass
class Counter:
    count: int = 0

    def next(self):
        self.count += 1
        return self.count


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (Counter, Counter.next),
        (lambda: Counter().next, lambda method: method()),
        (lambda: {1, 2, 3}, set.pop),
        (lambda: collections.deque([1, 2, 3]), collections.deque.pop),
        (lambda: bytearray(b"abc"), bytearray.pop),
        (lambda: [1, 2, 3].pop, lambda method: method()),
        (lambda: iter([1, 2, 3]), next),
        (lambda: np.random.default_rng(0), lambda generator: generator.random()),
        (lambda: np.random.default_rng(0).random, lambda method: method()),
        (lambda: torch.Generator().manual_seed(0), lambda generator: torch.rand(1, generator=generator).item()),
    ],
)
def test_state_without_tensors_moves_on_once_a_call(make, draw, calls):
    checked, given, plain = validate(draw)(draw), make(), make()
    assert [checked(given), checked(given)] == [draw(plain), draw(plain)]
    assert calls.passed


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.BatchNorm1d(4),
        lambda: nn.LSTM(4, 4),
        lambda: nn.utils.weight_norm(nn.Linear(4, 4)),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)),
        lambda: torch.fx.symbolic_trace(nn.Linear(4, 4)),
        lambda: torch.jit.trace(nn.Linear(4, 4), X),
        lambda: torch.compile(nn.Linear(4, 4), backend="eager"),
    ],
)
def test_a_modules_copy_computes_as_it_does(make, calls):
    def run(module, x):
        return module(x)

    validate(run, on_error="raise")(run)(make(), X)
    assert calls.passed


def test_a_copied_module_keeps_its_parameters_gradients_and_ties(calls):
    def step(module, alias):
        assert isinstance(module.weight, nn.Parameter)
        alias += 1
        return module.weight - module.weight.rate * module.weight.grad + module.bias

    layer = nn.Linear(4, 4)
    layer.weight.rate = 0.5
    layer(X).sum().backward()
    validate(step, on_error="raise")(step)(layer, layer.bias.detach()[:2])
    assert calls.passed


def test_locks_and_markers_are_passed_as_they_are(calls):
    marker, holder = object(), with_buffer()
    holder.lock, holder.library, holder.dtype, holder.layout = threading.Lock(), torch, torch.half, torch.strided
    holder.op, holder.log, holder.stream = torch.ops.aten.add.Tensor, logging.getLogger(), torch.Stream()
    validate(lambda held, mode: held.lock is holder.lock and mode is marker)(lambda held, mode: True)(holder, marker)
    assert calls.passed


def test_what_cannot_be_copied_is_warned_of_and_never_hides_a_write(calls):
    released = []

    class Engine:
        def __del__(self):
            released.append(True)

    engine = with_total(Engine())
    with pytest.warns(InspectorWarning, match="Engine cannot be copied"):
        validate(lambda held: held.total + 1)(lambda held: held.total + 1)(engine)
    with pytest.warns(InspectorWarning, match="Engine cannot be copied"):
        validate(lambda held: held.total.add_(1))(lambda held: held.total.sub_(5))(engine)
    assert calls.to_frame()["passed"].tolist() == [True, pd.NA]
    assert "changed a tensor in Engine" in calls.to_frame()["error"][1]
    assert (engine.total.tolist(), released) == ([-5, -5], [])

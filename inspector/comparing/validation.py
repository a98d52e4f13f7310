"""Runs a function beside its reference, and records how they compare."""

import fnmatch
import functools
import inspect
import os
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, ParamSpec, TypeVar

import torch
from torch.utils._pytree import tree_leaves

from inspector.aten.origins import line_name
from inspector.comparing import transfers
from inspector.comparing.comparison import Comparison, compare, outcomes_of
from inspector.comparing.failure_files import Failure
from inspector.comparing.isolation import Isolated
from inspector.comparing.outcome import with_copies
from inspector.comparing.tolerance import Tolerance
from inspector.comparing.trees import adapter_for
from inspector.comparing.validations import Validations, record_call
from inspector.exceptions import InspectorError, warn

P = ParamSpec("P")
R = TypeVar("R")
Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_NOT_THE_CALLER = (str(Path(__file__).parents[1]) + os.sep, str(Path(torch.__file__).parent) + os.sep)

_in_reference: ContextVar[bool] = ContextVar("in_reference", default=False)
# The seconds that validation has spent so far, which an enclosing call must not count as its own.
_overhead: ContextVar[float] = ContextVar("overhead", default=0.0)


def validate(
    reference_fn: Callable[..., Any],
    *,
    tolerance: Tolerance | None = None,
    map_inputs: Callable[..., Any] | None = None,
    map_output: Callable[[Any], Any] | None = None,
    map_reference: Callable[[Any], Any] | None = None,
    reference_on: Literal["host", "device"] = "host",
    on_error: Literal["record", "raise"] = "record",
    raise_on_failure: bool = False,
    return_reference: bool | Callable[[Any, Any], Any] = False,
    enabled: bool = True,
    name: str | None = None,
    **settings: Any,
) -> "Validator":
    """A decorator that also calls `reference_fn`, on copies of the same arguments, and records the comparison.

    If the reference is a model, `validate(reference).submodules(model)` checks each submodule against its twin.

    Args:
        tolerance, settings: as for `compare`.
        map_inputs: called with the arguments; returns the reference's as a tuple, or its keywords as a dict.
        map_output, map_reference: turn each side's result into what is compared.
        reference_on: "host" moves the reference's inputs to the CPU, as torch tensors. "device" leaves them.
        on_error: what to do with an error in the reference, a mapper or a metric. The function's own is always raised.
        raise_on_failure: raise an AssertionError with the report.
        return_reference: return the reference's result in the form of the function's, so that what follows is
            judged alone. A function (reference's result, own result) can do the conversion.
        enabled: False, or INSPECTOR_VALIDATE=0 in the environment, leaves the function as it is.
    """
    for option, value, choices in (
        ("reference_on", reference_on, ("host", "device")),
        ("on_error", on_error, ("record", "raise")),
    ):
        if value not in choices:
            raise InspectorError(f"{option}={value!r} is not an option; choose {' or '.join(choices)}")
    if not callable(reference_fn):
        raise InspectorError(f"the reference is a {type(reference_fn).__name__}; give a function or a module")
    return Validator(
        reference=reference_fn,
        tolerance=replace(tolerance or Tolerance(), **settings),
        map_inputs=map_inputs,
        map_output=map_output,
        map_reference=map_reference,
        on_host=reference_on == "host",
        raises_errors=on_error == "raise",
        raises_failures=raise_on_failure,
        return_reference=return_reference,
        enabled=enabled and os.environ.get("INSPECTOR_VALIDATE") != "0",
        name=name,
    )


@dataclass(frozen=True)
class Validator:
    reference: Callable[..., Any]
    tolerance: Tolerance
    map_inputs: Callable[..., Any] | None
    map_output: Callable[[Any], Any] | None
    map_reference: Callable[[Any], Any] | None
    on_host: bool
    raises_errors: bool
    raises_failures: bool
    return_reference: bool | Callable[[Any, Any], Any]
    enabled: bool
    name: str | None
    dtype: torch.dtype | None = None  # that the reference wants its float inputs in

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        if isinstance(function, type):
            raise InspectorError(f"{function.__name__} is a class; put the decorator on its method, such as forward")
        if not self.enabled:
            return function

        @functools.wraps(function, updated=())
        def validated(*args: P.args, **kwargs: P.kwargs) -> R:
            if not Validations.enabled or _in_reference.get():
                return function(*args, **kwargs)
            result: R = _Call(self, function, (args, kwargs)).run()
            return result

        return validated

    def submodules(self, model: torch.nn.Module, *, only: str = "*") -> ExitStack:
        """Checks each submodule whose name fits the pattern `only` against its namesake in the reference.

        That lasts until the result is closed, or leaves its `with` block.
        """
        if not isinstance(self.reference, torch.nn.Module):
            raise InspectorError("submodules need a model as the reference; give validate a torch.nn.Module")
        model = getattr(model, "_orig_mod", model)  # torch.compile puts that before every name
        twins = dict(self.reference.named_modules(remove_duplicate=False))
        chosen = {name: module for name, module in model.named_modules() if name and fnmatch.fnmatchcase(name, only)}
        lone = [name for name in chosen if name not in twins]
        if len(lone) == len(chosen):
            raise InspectorError(
                f"no submodule named like {only!r} has a twin in the reference; check both models' names"
            )
        if lone:
            warn(f"{len(lone)} submodules have no twin in the reference, and are not checked: {', '.join(lone[:5])}")
        dtype = next((weight.dtype for weight in self.reference.parameters() if weight.is_floating_point()), None)
        undo = ExitStack()
        for name, module in chosen.items():
            if name in twins and self.enabled:
                own = vars(module)
                if "forward" in own:
                    undo.callback(own.update, forward=own["forward"])
                else:
                    undo.callback(own.pop, "forward")
                validated = replace(self, reference=twins[name], name=name, dtype=dtype)(module.forward)
                # A compiled model must not trace our own code.
                own["forward"] = torch.compiler.disable(validated)  # type: ignore[no-untyped-call]
        return undo


class _Call:
    def __init__(self, validator: Validator, function: Callable[..., Any], arguments: Arguments) -> None:
        self._validator, self._function, self._arguments = validator, function, arguments
        # The tensors of the object whose method it is are its state, like a module's, and not the call's inputs.
        self._owners = arguments[0][:1] if _is_method(function) else ()
        self._row: dict[str, Any] = {
            "name": validator.name or getattr(function, "__qualname__", type(function).__name__),
            "caller": _caller(),
            "shapes": transfers.signature(self._tensors(arguments)),
            "passed": None,
        }
        self._comparison: Comparison | None = None
        self._saved: Arguments = (), {}

    def run(self) -> Any:
        began, before = time.perf_counter(), _overhead.get()
        inputs = self._guarded(self._reference_inputs)  # first, since the function may write to its own
        output, seconds = self._timed(self._function, self._arguments)
        seconds -= _overhead.get() - before
        self._row["time_ms"] = seconds * 1e3
        try:
            result = output if inputs is None else self._guarded(lambda: self._check(inputs, output), output)
        finally:
            record_call(self._row, self._failure if self._row["passed"] is False else None)
            _overhead.set(before + time.perf_counter() - began - seconds)
        if self._validator.raises_failures and self._row["passed"] is False:
            raise AssertionError(f"{self._row['name']}, called at {self._row['caller']}:\n{self._comparison}")
        return result

    def _guarded(self, work: Callable[[], Any], otherwise: Any = None) -> Any:
        token = _in_reference.set(True)
        try:
            return work()
        except Exception as error:
            self._row |= {"passed": None, "error": f"{type(error).__name__}: {error}"}
            if self._validator.raises_errors:
                raise
            return otherwise
        finally:
            _in_reference.reset(token)

    def _reference_inputs(self) -> Isolated:
        validator, (args, kwargs) = self._validator, self._arguments
        if validator.map_inputs:
            mapped = validator.map_inputs(*args, **kwargs)
            args, kwargs = ((), dict(mapped)) if isinstance(mapped, Mapping) else (_as_tuple(mapped), {})
        # A failure's file takes only tensors and plain data, and the reference may write to its own copies.
        leaves = tree_leaves((args, kwargs))
        objects = [leaf for leaf in leaves if adapter_for(leaf) is None]
        self._saved = transfers.copied((args, kwargs), validator.on_host, shared=objects)
        return Isolated((args, kwargs), validator.on_host, validator.dtype, self._owners)

    def _tensors(self, tree: Any) -> list[Any]:
        """A tensor that is passed twice is listed twice."""
        return [tensor for leaf in tree_leaves(tree) for tensor in transfers.tensors_in(leaf, self._owners)]

    def _written(self, inputs: Arguments) -> tuple[dict[str, Any], dict[str, Any]]:
        """The tensors in the function's arguments, and those in the reference's.

        The state of a module or of `self` counts unless `map_inputs` has put something else in its place.
        """
        sides = tree_leaves(self._arguments), tree_leaves(inputs)
        twins = {index for index, (ours, theirs) in enumerate(zip(*sides, strict=False)) if type(ours) is type(theirs)}
        return self._by_argument(sides[0], twins), self._by_argument(sides[1], twins)

    def _by_argument(self, leaves: list[Any], with_state: set[int]) -> dict[str, Any]:
        """Each argument's tensor or, if it is an object that holds several, a list of them."""
        held = {}
        for index, leaf in enumerate(leaves):
            tensors = transfers.tensors_in(leaf, in_modules=True) if index in with_state else self._tensors(leaf)
            if tensors:
                held[f"argument {index}"] = tensors[0] if len(tensors) == 1 else tensors
        return held

    def _timed(self, function: Callable[..., Any], arguments: Arguments) -> tuple[Any, float]:
        transfers.synchronize(self._tensors(arguments))
        start = time.perf_counter()
        result = function(*arguments[0], **arguments[1])
        transfers.synchronize(self._tensors(result))
        return result, time.perf_counter() - start

    def _check(self, inputs: Isolated, output: Any) -> Any:
        validator = self._validator
        inputs.check_unshared()  # before the reference can write to the caller's tensors
        result, seconds = self._timed(validator.reference, inputs.arguments)
        inputs.check_unshared()
        self._row["reference_ms"] = seconds * 1e3
        actual = validator.map_output(output) if validator.map_output else output
        expected = validator.map_reference(result) if validator.map_reference else result
        if actual is None and expected is None:  # they write their results into their arguments
            actual, expected = self._written(inputs.arguments)
        self._comparison = comparison = compare(actual, expected, tolerance=validator.tolerance)
        failures = (
            f"{name}: {text}" if name else text
            for name, outcome in outcomes_of(comparison).items()
            for text in outcome.failures
        )
        self._row |= comparison.metrics | {"passed": comparison.passed, "failure": next(failures, None)}
        if callable(validator.return_reference):
            return validator.return_reference(result, output)
        return (
            transfers.in_form_of(output, result if validator.map_output else expected)
            if validator.return_reference
            else output
        )

    def _failure(self) -> Failure:
        assert self._comparison is not None
        validator = self._validator
        as_called = not (validator.map_inputs or validator.map_output) and inspect.isfunction(self._function)
        on_host = all(
            type(leaf) is torch.Tensor and leaf.is_cpu
            for leaf in tree_leaves(self._arguments)
            if hasattr(leaf, "shape")
        )
        outcomes = {name: with_copies(outcome) for name, outcome in outcomes_of(self._comparison).items()}
        return Failure(
            outcomes, self._comparison.tolerance, self._saved, self._function if as_called and on_host else None
        )


def _is_method(function: Callable[..., Any]) -> bool:
    return inspect.isfunction(function) and list(inspect.signature(function).parameters)[:1] == ["self"]


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _caller() -> str:
    frames = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(inspect.currentframe()))
    return next((line_name(file, line) for file, line in frames if not file.startswith(_NOT_THE_CALLER)), "(unknown)")

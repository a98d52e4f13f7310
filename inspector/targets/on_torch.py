"""PyTorch itself: on another device, in another type, or compiled."""

import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from typing import Any
from unittest.mock import patch

import torch
from torch.export import ExportedProgram
from torch.export.passes import move_to_device_pass
from torch.utils._pytree import tree_leaves

from inspector.backends.in_process import torch_backend
from inspector.comparing.transfers import synchronize, tensors_in
from inspector.exceptions import InspectorError
from inspector.ir.change import Change, Fault, Point, set_literal
from inspector.ir.experiment import Runtime
from inspector.numerics.metrics import identical
from inspector.numerics.names import dtype_name
from inspector.render.text import reason
from inspector.targets.calls import Call
from inspector.targets.converting import convert, needs_converting
from inspector.targets.program_io import traced_inputs, traced_outputs
from inspector.targets.runner import Runner, Target, require_program
from inspector.targets.timing_torch import TimedRunner
from inspector.targets.toolchain import (
    Toolchain,
    ToolchainStep,
    Workarounds,
    guilty_passes,
    is_plain_data,
    is_timing_operators,
    module_choices,
)

# The options of inductor that turn a pass off, with the value that does. The widest in their effects come last.
_INDUCTOR_PASSES = {
    "joint_graph_constant_folding": False,
    "layout_optimization": False,
    "inplace_buffers": False,
    "allow_buffer_reuse": False,
    "pattern_matcher": False,
    "max_fusion_size": 1,
    "use_pre_grad_passes": False,
    "use_post_grad_passes": False,
}


def eager(*, device: str | torch.device = "cpu", dtype: torch.dtype | None = None) -> Target:
    """Runs what `model.to(device, dtype)` does."""
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise InspectorError(f"dtype is {dtype!r}; give one of torch's float types, such as torch.float16")
    try:
        torch.empty(0, device=device, dtype=dtype)
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise InspectorError(f"torch cannot use {device} here ({reason(error)}); choose another device") from None
    target = TorchTarget(torch_backend(torch.device(device).type, str(dtype)), torch.device(device), dtype)
    runtime = Runtime("eager", {"device": str(device), "dtype": dtype and dtype_name(dtype)})
    return replace(target, toolchain=Toolchain([ToolchainStep("", target)], runtime=runtime, times_operators=True))


def compiled(**options: Any) -> Target:
    """Runs what `torch.compile(model, **options)` does."""
    tracing = {name: value for name, value in options.items() if name not in ("backend", "mode", "options")}
    backend, whole = options.get("backend", "inductor"), _compiling(options)

    def settings_without(passes: list[str]) -> dict[str, Any]:
        of_mode: dict[str, Any] = import_module("torch._inductor").list_mode_options(options.get("mode") or "default")
        return of_mode | (options.get("options") or {}) | {name: _INDUCTOR_PASSES[name] for name in passes}

    def without(passes: list[str]) -> Target:
        return _compiling(tracing | {"options": settings_without(passes)})

    def changes(faults: list[Fault]) -> Iterator[Change]:
        if (passes := guilty_passes(faults, "inductor")) and is_plain_data(settings := settings_without(passes)):
            code = f"# For torch.compile(model, options=options), in place of mode=.\noptions = {settings!r}"
            off = [name for name, value in settings.items() if (name, value) in _INDUCTOR_PASSES.items()]
            yield Change(f"{' and '.join(off)} off", Point.TOOLCHAIN, code, setting="options")
        yield from (_off_the_compiler(modules) for modules in module_choices(faults) if all(modules))  # not the whole

    steps = [
        ToolchainStep("dynamo", _compiling(tracing | {"backend": "eager"})),
        ToolchainStep("autograd", _compiling(tracing | {"backend": "aot_eager"})),
        ToolchainStep("inductor", whole, _inductor_passes, without),
    ]
    if backend != "inductor":
        steps = steps[:2] if backend == "aot_eager" else steps[:1]
        steps += [] if backend in ("eager", "aot_eager") else [ToolchainStep("", whole)]
    runtime = Runtime("compiled", options) if is_plain_data(options) else None
    workarounds = Workarounds(changes, lambda variables: compiled(**tracing, options=variables["options"]))
    return replace(whole, toolchain=Toolchain(steps, runtime=runtime, workarounds=workarounds))


def _off_the_compiler(modules: tuple[str, ...]) -> Change:
    code = f"""\
# Before torch.compile(model), have these modules run eagerly.
import torch
for name in {set_literal(modules)}:
    module = model.get_submodule(name)
    module.forward = torch.compiler.disable(module.forward)"""
    return Change("off the compiler", Point.MODEL, code, modules)


def _compiling(options: dict[str, Any]) -> "TorchTarget":
    return TorchTarget("torch.compile", compile=partial(_compile, options=options), compiles_as_it_runs=True)


def _inductor_passes() -> list[str]:
    known = import_module("torch._inductor").list_options()
    return [name for name in _INDUCTOR_PASSES if name in known]


@dataclass(frozen=True)
class TorchTarget:
    """It takes a program, as every target does. It can also run the user's module with no export in between."""

    backend: str
    device: torch.device | None = None
    dtype: torch.dtype | None = None
    compile: Callable[[torch.nn.Module], Callable[..., Any]] = lambda module: module
    compiles_as_it_runs: bool = False  # so its first runs tell nothing of the model's speed
    toolchain: Toolchain = field(default_factory=lambda: Toolchain([]), compare=False)

    def __call__(self, program: ExportedProgram) -> Runner:
        require_program(program)
        self.toolchain.announce()
        module = (move_to_device_pass(program, self.device) if self.device else program).module()
        if self.dtype is None or not needs_converting(module, traced_inputs(program), self.dtype):
            if self.toolchain.times_operators and is_timing_operators():
                return TimedRunner(self._plainly(module), self.backend, module, self._plainly)
            return Runner(self._plainly(self.compile(module)), self.backend)

        function = self.compile(convert(module, self.dtype))
        outputs = traced_outputs(program)

        def run(*arguments: Any, **keywords: Any) -> Any:
            """The results get the program's types again, as a backend's do that computes in another."""
            results = tree_leaves(_run(function, self.device, self.dtype, arguments, keywords))
            pairs = zip(results, outputs, strict=True)
            return [result.to(output.dtype) if torch.is_tensor(output) else result for result, output in pairs]

        return Runner(run, self.backend)

    def _plainly(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arguments, **keywords: _run(function, self.device, None, arguments, keywords)

    def function_of(self, module: torch.nn.Module) -> Callable[..., Any]:
        """Returns what runs a module of the target's type, on inputs on its device. It may change the module."""
        self.toolchain.announce()
        return self.compile(module.to(self.device) if self.device else module)


def moved(call: Call, device: torch.device | None, dtype: torch.dtype | None) -> Call:
    """Returns the call with its tensors on the device, and its floats in the type. Those that are so stay the same."""
    tensors = tensors_in(call.tree)
    changed = [tensor.to(device, dtype if tensor.is_floating_point() else None) for tensor in tensors]
    return call if all(new is old for new, old in zip(changed, tensors, strict=True)) else call.with_tensors(changed)


def _run(
    function: Callable[..., Any],
    device: torch.device | None,
    dtype: torch.dtype | None,
    arguments: tuple[Any, ...],
    keywords: dict[str, Any],
) -> Any:
    """Calls the function on moved inputs, and hands back to the caller's tensors what it wrote to those."""
    call = Call(arguments, keywords)
    on_device = moved(call, device, dtype)
    pairs = list(zip(tensors_in(call.tree), tensors_in(on_device.tree), strict=True))
    results = on_device.of(function)
    synchronize(tensors_in(results))
    for given, used in pairs:
        if used is not given and not identical(used.to(given.device), given.to(used.dtype)):
            given.copy_(used)
    return results


def _compile(module: torch.nn.Module, options: dict[str, Any]) -> Callable[..., Any]:
    """As in a new process, whatever was compiled before.

    Past a few compilations of one function, torch runs it eagerly, which would pass for a sound compiler. And it makes
    a size dynamic if any model of the same class was called with another, which compiles a different program.
    """
    if "isolate_recompiles" in inspect.signature(torch.compile).parameters:
        options = {"isolate_recompiles": True} | options  # ours must not use up the user's allowance
    limits = dict.fromkeys(("recompile_limit", "accumulated_recompile_limit"), sys.maxsize)
    function, scopes = torch.compile(module, **options), _unimportable_scopes(module)
    config, pgo = import_module("torch._dynamo.config"), import_module("torch._dynamo.pgo")
    sizes_seen: dict[Any, Any] = defaultdict(pgo.CodeState)

    def run(*arguments: Any, **keywords: Any) -> Any:
        with config.patch(limits), patch.object(pgo, "_CODE_STATE", sizes_seen), _without_names(scopes):
            return function(*arguments, **keywords)

    return run


def _unimportable_scopes(module: torch.nn.Module) -> list[dict[str, Any]]:
    """The globals of the model's code, where that was run from a path and never imported."""
    scopes = (
        getattr(inspect.unwrap(part.forward), "__globals__", {})
        for part in module.modules()
        if hasattr(part, "forward")
    )
    return list({id(scope): scope for scope in scopes if scope.get("__name__", "sys") not in sys.modules}.values())


@contextmanager
def _without_names(scopes: list[dict[str, Any]]) -> Iterator[None]:
    """torch.compile imports a function's globals by their name, and reads them directly only if they have none."""
    names = [scope.pop("__name__") for scope in scopes]
    try:
        yield
    finally:
        for scope, name in zip(scopes, names, strict=True):
            scope["__name__"] = name

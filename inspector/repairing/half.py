"""Keeps the fewest modules of a float16 or bfloat16 model in float32, with the casts that they need.

A module in float32 computes its own operators so. Its children stay narrow, unless they are chosen too.
"""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

import torch

from inspector.exceptions import InspectorError
from inspector.ir.change import Change, Fix, Point, set_literal
from inspector.render.text import number
from inspector.repairing.bench import Bench, Search, Trial
from inspector.repairing.range_watch import HEADROOM, Trouble, watched
from inspector.repairing.torch_model import RepairableModel

_NO_NESTING = """\
for module in model.modules():
    if isinstance(module, torch.nn.TransformerEncoder):
        module.use_nested_tensor = False  # its fused path would pass over the casts
"""


@dataclass(frozen=True)
class _Plan:
    """Each is a set of modules."""

    wide: frozenset[str] = frozenset()
    wide_results: frozenset[str] = frozenset()  # that do not fit, and go on in float32 by type promotion
    narrow_inputs: frozenset[str] = frozenset()  # that get some of those, and cannot take them


class HalfSearch(Search):
    def __init__(self, bench: Bench, model: RepairableModel, device: torch.device | None, dtype: torch.dtype) -> None:
        if not isinstance(model.original, torch.nn.Module) or isinstance(model.original, torch.fx.GraphModule):
            raise InspectorError(
                f"an exported model has no modules to keep in float32; give the module itself to repair it in {dtype}"
            )
        self._bench, self._model, self._device, self._dtype = bench, model, device, dtype
        self._modules = dict(model.original.named_modules())
        as_it_is = watched(model.module(Fix()), model.calls, None, None)
        self._callers, self._computing, self._last = as_it_is.callers, as_it_is.computing, as_it_is.last
        self._plans = {Fix(): _Plan()}

    def run(self) -> None:
        """First it makes room for the values that overflow, or nearly do. Then it sees to the rounding."""
        bench = self._bench
        self._watch(bench.trials.values())
        if bench.will_do(bench.baseline):
            return
        plan = self._in_range(_Plan())
        if self._try(plan):
            return

        def loss(layers: frozenset[str], runs: list[int]) -> float:
            return bench.quick_loss(self._fix(replace(plan, wide=plan.wide | layers)), runs)

        sizes = {name: self._added_bytes(name) for name in self._callers if name not in plan.wide}
        chosen = bench.layer_choice(sizes, loss).layers(bench.aim)
        self._try(self._in_range(replace(plan, wide=plan.wide.union(chosen))))

    def objection(self, trial: Trial, runs: list[int]) -> str | None:
        trouble = self._trouble(self._plans[trial.fix], runs)
        if trouble is None or trouble.largest is None:
            return None
        place = f"the module {trouble.module}" if trouble.module else "the model's own forward method"
        if math.isinf(trouble.largest):
            return f"{place} overflows"
        return f"under {HEADROOM}x headroom: {number(trouble.largest)} in {place}"

    def _try(self, plan: _Plan) -> bool:
        if not plan.wide:
            return False
        self._plans[fix := self._fix(plan)] = plan
        self._watch([trial := self._bench.trial(fix)])
        return self._bench.will_do(trial)

    def _watch(self, trials: Collection[Trial]) -> None:
        for trial in trials:
            trial.objection = "its headroom was not checked"  # which stands if the budget ends
        for trial in trials:
            trial.objection = self.objection(trial, self._bench.seen)

    def _in_range(self, plan: _Plan) -> _Plan:
        """Sees to the first trouble of a run until there is none, or none that it can cure."""
        while (trouble := self._trouble(plan, self._bench.seen)) and (cured := _cured(plan, trouble)) != plan:
            plan = cured
        return plan

    def _trouble(self, plan: _Plan, runs: list[int]) -> Trouble | None:
        self._bench.budget.start("looking for values that are too large")
        calls = [self._model.calls[run] for run in runs]
        return watched(self._model.module(self._fix(plan)), calls, self._device, self._dtype).trouble

    def _fix(self, plan: _Plan) -> Fix:
        layers = [name for name in self._modules if name in plan.wide]
        casts = "".join(f"    {name!r}: ({given}, {returned}),\n" for name, given, returned in self._casts(plan))
        code = f"""\
# In place of model.to({self._dtype}), keep the weights of these modules in float32.
import copy
import torch
in_float32 = {set_literal(name for name in self._modules if self._owner(name) in plan.wide)}
casts = {{  # the types of a module's inputs and of its results. None leaves them as they are
{casts}}}
def own_tensors(module):
    return [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
def cast(tree, dtype):
    if isinstance(tree, (dict, list)):  # in place, since a module may write to it, as to a cache
        for key in list(tree.keys()) if isinstance(tree, dict) else range(len(tree)):
            tree[key] = cast(tree[key], dtype)
    elif isinstance(tree, tuple):
        return getattr(tree, "_make", type(tree))([cast(item, dtype) for item in tree])
    return tree.to(dtype) if dtype and torch.is_tensor(tree) and tree.is_floating_point() else tree
{_NO_NESTING if self._model.has_nested_tensors else ""}model.float()
kept = {{name: copy.deepcopy(own_tensors(model.get_submodule(name))) for name in in_float32}}
model.to({self._dtype})
for name, tensors in kept.items():
    for key, tensor in tensors:
        setattr(model.get_submodule(name), key, tensor)
for name, (given, returned) in casts.items():
    module = model.get_submodule(name)
    module.register_forward_pre_hook(lambda _, *call, dtype=given: cast(call, dtype), with_kwargs=True)
    module.register_forward_hook(lambda _, __, result, dtype=returned: cast(result, dtype))"""
        return Fix((Change("keep float32", Point.CONVERSION, code, tuple(layers)),))

    def _casts(self, plan: _Plan) -> Iterable[tuple[str, torch.dtype | None, torch.dtype | None]]:
        """A module gets its inputs in its own type, and returns its results in its caller's."""
        in_float32: set[str] = set()
        for name, callers in self._callers.items():  # a caller comes before what it calls
            has_wide_caller = bool(callers) and callers <= in_float32
            if name in plan.wide:
                in_float32.add(name)
                stays_wide = has_wide_caller or name in plan.wide_results or name in self._last
                yield name, torch.float32, None if stays_wide else self._dtype
            elif has_wide_caller and name not in self._computing:  # it only passes values on
                in_float32.add(name)
            elif has_wide_caller:
                yield name, self._dtype, torch.float32
            elif not name or name in plan.narrow_inputs or not callers.isdisjoint(in_float32):
                yield name, self._dtype, None

    def _owner(self, name: str) -> str:
        """A module that is never called, such as a list of parameters, belongs to the nearest one that is."""
        while name and name not in self._callers:
            is_container = any(called.startswith(f"{name}.") for called in self._callers)
            if is_container:
                return name
            name = name.rpartition(".")[0]
        return name

    def _added_bytes(self, layer: str) -> int:
        modules = (
            module for name, module in self._modules.items() if name.startswith(layer) and self._owner(name) == layer
        )
        tensors = (one for module in modules for one in (*module.parameters(False), *module.buffers(False)))
        return sum(2 * tensor.numel() for tensor in tensors if tensor.is_floating_point())


def _cured(plan: _Plan, trouble: Trouble) -> _Plan:
    module = {trouble.module}
    if trouble.module in plan.wide:
        return replace(plan, wide_results=plan.wide_results | module) if trouble.largest else plan
    if trouble.largest is None and plan.wide_results and trouble.module not in plan.narrow_inputs:
        return replace(plan, narrow_inputs=plan.narrow_inputs | module)
    return replace(plan, wide=plan.wide | module)

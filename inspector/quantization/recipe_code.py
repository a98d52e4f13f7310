"""Writes a change to a PT2E quantizer's recipe as code. It edits the configs that the quantizer has, so all else stays.

There is code only for the quantizers that our tests run it on. For others, a comment says what to change.
"""

from collections.abc import Sequence
from textwrap import indent

from inspector.backends import ethos_u, xnnpack
from inspector.ir.change import Change, Point, set_literal
from inspector.ir.trace import CPU

PER_CHANNEL, RECALIBRATE, HISTOGRAMS = "per-channel weights", "recalibrate", "histogram observers"
SIXTEEN_BITS, DYNAMIC_SCALES, KEEP_FLOAT = "16-bit activations", "dynamic quantization", "keep float"
PLAIN_SCALARS = "plain scalars"

_IN_WORDS = {
    PLAIN_SCALARS: "keep it from making float tensors of numbers, which breaks sums of indices.",
    PER_CHANNEL: "give each weight one scale for each output channel.",
    RECALIBRATE: "observe activations by their minimum and maximum.\n# Then calibrate on inputs like those measured.",
    HISTOGRAMS: "observe activations by their histograms, which clips rare values.",
    SIXTEEN_BITS: "quantize activations to 16 bits.",
    DYNAMIC_SCALES: "choose the activations' scales in each run, with per-channel weights.",
    KEEP_FLOAT: "leave these modules in float.",
}
_BY_CHANNEL = """\
eps = float(config.weight.observer_or_fake_quant_ctr().eps)
observer = pt2e.PerChannelMinMaxObserver.with_args(eps=eps)
weight = replace(config.weight, qscheme=torch.per_channel_symmetric, ch_axis=0)
weight = replace(weight, observer_or_fake_quant_ctr=observer)"""
_STATIC_ONLY = """\
if config.input_activation.is_dynamic:
    return config"""
_OBSERVED_BY = f"""\
{_STATIC_ONLY}
eps = float(config.input_activation.observer_or_fake_quant_ctr().eps)
observer = pt2e.{{}}.with_args(eps=eps)
spec = replace(config.input_activation, observer_or_fake_quant_ctr=observer)"""
_WITH_SPEC = """\
output = config.output_activation and spec
return replace(config, input_activation=spec, output_activation=output)"""
# The bodies of `changed(config)`.
_EDITS = {
    PER_CHANNEL: f"{_BY_CHANNEL}\nreturn replace(config, weight=weight)",
    RECALIBRATE: f"{_OBSERVED_BY.format('MinMaxObserver')}\n{_WITH_SPEC}",
    HISTOGRAMS: f"{_OBSERVED_BY.format('HistogramObserver')}\n{_WITH_SPEC}",
    SIXTEEN_BITS: f"""\
{_STATIC_ONLY}
observer = pt2e.MinMaxObserver.with_args(eps=2**-20)
spec = replace(config.input_activation, dtype=torch.int16, quant_min=-32767, quant_max=32767)
spec = replace(spec, qscheme=torch.per_tensor_symmetric, observer_or_fake_quant_ctr=observer)
{_WITH_SPEC}""",
    DYNAMIC_SCALES: f"""\
{_BY_CHANNEL}
spec = replace(config.input_activation, dtype=torch.int8, quant_min=-128, quant_max=127)
observer = pt2e.PlaceholderObserver.with_args(eps=2**-12)
spec = replace(spec, is_dynamic=True, observer_or_fake_quant_ctr=observer)
return replace(config, input_activation=spec, output_activation=None, weight=weight)""",
}
_IN_FLOAT = """\
def is_in_float(node):
    modules = [path for path, _ in node.meta.get("nn_module_stack", {}).values()] or [""]
    return modules[-1] in keep_float"""


class Recipe:
    """Of a quantizer that we have no code for."""

    least_scale = 2**-12  # of its observers
    offers: tuple[str, ...] = (PER_CHANNEL, RECALIBRATE, SIXTEEN_BITS)  # besides layers in float
    workarounds: tuple[str, ...] = ()  # for a model that the quantizer itself fails on
    lacks = frozenset[str]()  # the changes that its backend has no kernels for
    scales_each_row = False  # in dynamic quantization, where PT2E has one scale for the whole tensor

    def change(self, name: str, layers: Sequence[str] = ()) -> Change:
        code = self._keeping(layers) if name == KEEP_FLOAT else self._editing(name)
        lines = f"# Before the model is quantized, {_IN_WORDS[name]}", code
        return Change(name, Point.QUANTIZER, "\n".join(filter(None, lines)), tuple(layers))

    def _editing(self, name: str) -> str:
        return ""

    def _keeping(self, layers: Sequence[str]) -> str:
        return "\n".join(f"#   {layer!r}" for layer in layers)


class _AnyQuantizer(Recipe):
    """Its code is shown only once it has been run on the user's quantizer."""

    offers: tuple[str, ...] = ()

    def _keeping(self, layers: Sequence[str]) -> str:
        return f"""\
from torchao.quantization.pt2e.quantizer import QuantizationAnnotation
keep_float = {set_literal(layers)}
{_IN_FLOAT}
def annotate(model, earlier=quantizer.annotate):
    for node in filter(is_in_float, model.graph.nodes):  # a quantizer passes over what is annotated
        node.meta["quantization_annotation"] = QuantizationAnnotation(_annotated=True)
    return earlier(model)
quantizer.annotate = annotate"""


class _XnnpackQuantizer(Recipe):
    offers: tuple[str, ...] = (PER_CHANNEL, RECALIBRATE, HISTOGRAMS, SIXTEEN_BITS)
    workarounds = (PLAIN_SCALARS,)

    def _editing(self, name: str) -> str:
        if name == PLAIN_SCALARS:
            return "quantizer.transform_for_annotation = lambda model: model"
        return f"""\
{_changed(name)}
if quantizer.global_config:
    quantizer.set_global(changed(quantizer.global_config))
by_module = quantizer.module_type_config, quantizer.module_name_config
for configs in (quantizer.operator_type_config, *by_module):
    configs.update({{key: changed(config) for key, config in configs.items() if config}})"""

    def _keeping(self, layers: Sequence[str]) -> str:
        """Its `set_module_name(name, None)` asserts."""
        return f"""\
keep_float = {set_literal(layers)}
{_IN_FLOAT}
def is_quantized(node, earlier=quantizer.filter_fn):
    return not is_in_float(node) and (earlier is None or earlier(node))
quantizer.set_filter_function(is_quantized)"""


class _ForXnnpack(_XnnpackQuantizer):
    offers = (*_XnnpackQuantizer.offers, DYNAMIC_SCALES)
    lacks = frozenset([SIXTEEN_BITS])
    scales_each_row = True

    def change(self, name: str, layers: Sequence[str] = ()) -> Change:
        if name in self.lacks:
            words = "# XNNPACK has no 16-bit kernels. This is what a backend that has them would give."
            return Change(name, Point.QUANTIZER, words)
        return super().change(name, layers)


class _ArmQuantizer(Recipe):
    least_scale = 2**-16
    offers = _XnnpackQuantizer.offers

    def _editing(self, name: str) -> str:
        return f"""\
{_changed(name)}
if quantizer.global_config:
    quantizer.set_global(changed(quantizer.global_config))
for part in quantizer.quantizer.quantizers:  # those for a module, a type or a node
    if getattr(part, "quantization_config", None) and part.quantization_config.weight:
        part.quantization_config = changed(part.quantization_config)"""

    def _keeping(self, layers: Sequence[str]) -> str:
        """Its `set_module_name` takes a module with all that it holds, and quantizes inputs and outputs regardless."""
        return f"""\
from executorch.backends.arm.quantizer.arm_quantizer_utils import NodeFinder
keep_float = {set_literal(layers)}
{_IN_FLOAT}
class InFloat(NodeFinder):
    def find_nodes(self, model):
        for node in model.graph.nodes:
            beside = [node] if node.op == "call_function" else [*node.users, *node.all_input_nodes]
            if all(is_in_float(other) for other in beside if other.op == "call_function"):
                yield node
quantizer.set_node_finder(None, InFloat())"""


class _Torchao(Recipe):
    """Its `quantize_`, which has no observers, and whose weights have a scale for each channel at least."""

    def _keeping(self, layers: Sequence[str]) -> str:
        return f"""\
import torch
from torchao.quantization import quantize_
keep_float = {set_literal(layers)}
def is_quantized(module, name):
    return isinstance(module, torch.nn.Linear) and name not in keep_float
quantize_(model, config, filter_fn=is_quantized)  # in place of your call; filter one for embeddings alike"""


def _changed(name: str) -> str:
    imports = "from dataclasses import replace\nimport torch\nfrom torchao.quantization import pt2e"
    return f"{imports}\ndef changed(config):\n{indent(_EDITS[name], '    ')}"


_BY_BACKEND: dict[str, type[Recipe]] = {
    xnnpack.BACKEND.name: _ForXnnpack,
    ethos_u.BACKEND.name: _ArmQuantizer,
    CPU: _XnnpackQuantizer,  # which is what ExecuTorch's guides use for its own kernels too
}


def likely_recipe(backends: set[str], is_torchao: bool) -> Recipe:
    """For a dump, which does not say what quantizer made it."""
    return _Torchao() if is_torchao else _BY_BACKEND.get(min(backends - {CPU}, default=CPU), Recipe)()


def recipe_of(quantizer: object, backend: str | None) -> Recipe:
    classes = {kind.__name__ for kind in type(quantizer).__mro__}
    if "XNNPACKQuantizer" in classes:
        return _ForXnnpack() if backend == xnnpack.BACKEND.name else _XnnpackQuantizer()
    return _ArmQuantizer() if "TOSAQuantizer" in classes else _AnyQuantizer()

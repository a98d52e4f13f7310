"""Works out from a graph how it was quantized, and writes a change to that as code that can be pasted.

The code goes after the lines that set `quantizer` up, and before `prepare_pt2e`.
"""

from dataclasses import dataclass

from inspector.backends import ethos_u, qualcomm, xnnpack
from inspector.ir.trace import CPU
from inspector.quantization.quantizers import DYNAMIC, STATIC, WEIGHT
from inspector.quantization.sensitivity import Sensitivity

PER_CHANNEL, RECALIBRATE = "per-channel weights", "recalibrate"
SIXTEEN_BITS, KEEP_FLOAT = "16-bit activations", "keep float"

_CALIBRATE = "# After prepare_pt2e, calibrate on the inputs of this dump, and on more like them."
_IN_WORDS = {
    PER_CHANNEL: "# Give each weight one scale for each output channel.",
    RECALIBRATE: f"# Observe activations by their minimum and maximum.\n{_CALIBRATE}",
    SIXTEEN_BITS: "# Quantize activations to 16 bits, if the backend has kernels for that.",
    KEEP_FLOAT: "# Leave these modules out of quantization.",
}


@dataclass(frozen=True)
class Recipe:
    """Of a quantizer that we do not know, so that its code is only a comment."""

    is_per_channel: bool
    is_dynamic: bool
    weight_range: tuple[int, int]
    only_linears: bool

    least_scale = 2**-12  # of its observers
    lacks = frozenset[str]()  # the changes that its backend has no kernels for

    def code(self, change: str, layers: list[str]) -> str:
        return (_listed(layers) if change == KEEP_FLOAT else "") + _IN_WORDS[change]


class _XnnpackQuantizer(Recipe):
    def code(self, change: str, layers: list[str]) -> str:
        if change == KEEP_FLOAT:  # its set_module_name(name, None) asserts
            return _listed(layers) + (
                "def is_quantized(node, earlier=quantizer.filter_fn):\n"
                '    modules = [path for path, _ in node.meta.get("nn_module_stack", {}).values()] or [""]\n'
                "    return modules[-1] not in keep_float and (earlier is None or earlier(node))\n"
                "quantizer.set_filter_function(is_quantized)"
            )
        options = f"is_per_channel={self.is_per_channel or change == PER_CHANNEL}"
        if self.is_dynamic:
            options += ", is_dynamic=True"
        if self.weight_range != (-127, 127):
            options += ", weight_qmin={}, weight_qmax={}".format(*self.weight_range)
        lines = [
            "import torch",
            "from executorch.backends.xnnpack.quantizer import xnnpack_quantizer",
            f"config = xnnpack_quantizer.get_symmetric_quantization_config({options})",
        ]
        if change != PER_CHANNEL:
            lines += [
                "from dataclasses import replace",
                "from torchao.quantization.pt2e import MinMaxObserver",
                f"observer = MinMaxObserver.with_args(eps=2**-{20 if change == SIXTEEN_BITS else 12})",
                "spec = replace(config.input_activation, observer_or_fake_quant_ctr=observer)",
            ]
            if change == SIXTEEN_BITS:
                lines.append("spec = replace(spec, dtype=torch.int16, quant_min=-32768, quant_max=32767)")
            lines.append("config = replace(config, input_activation=spec, output_activation=spec)")
        if self.only_linears:  # a config for an operator wins over the global one, and leaves the others as they are
            lines.append("quantizer.set_operator_type(torch.ops.aten.linear.default, config)")
        else:
            lines.append("quantizer.set_global(config)")
        return "\n".join([*lines, _CALIBRATE] if change == RECALIBRATE else lines)


class _ForXnnpack(_XnnpackQuantizer):
    lacks = frozenset([SIXTEEN_BITS])

    def code(self, change: str, layers: list[str]) -> str:
        if change in self.lacks:
            return "# XNNPACK has no 16-bit kernels. This is what a backend that has them would give."
        return super().code(change, layers)


class _Torchao(Recipe):
    """Its `quantize_`, which has no observers, and whose weights have a scale for each channel at least."""

    def code(self, change: str, layers: list[str]) -> str:
        if change != KEEP_FLOAT:
            return super().code(change, layers)
        return f"import torch\n{_listed(layers)}" + (
            "def is_quantized(module, name):\n"
            "    return isinstance(module, torch.nn.Linear) and name not in keep_float\n"
            "quantize_(model, config, filter_fn=is_quantized)  # in place of your call; filter one for embeddings alike"
        )


class _ArmQuantizer(Recipe):
    least_scale = 2**-16

    def code(self, change: str, layers: list[str]) -> str:
        if change == KEEP_FLOAT:
            return f"{_listed(layers)}for name in keep_float:\n    quantizer.set_module_name(name, None)"
        if change == RECALIBRATE:
            return super().code(change, layers)
        config = f"get_symmetric_{'a16w8_' if change == SIXTEEN_BITS else ''}quantization_config"
        return (
            f"from executorch.backends.arm.quantizer.arm_quantizer import {config}\n"
            f"quantizer.set_global({config}(is_per_channel={self.is_per_channel or change == PER_CHANNEL}))"
        )


class _QnnQuantizer(Recipe):
    def code(self, change: str, layers: list[str]) -> str:
        if change in (KEEP_FLOAT, RECALIBRATE):
            return super().code(change, layers)
        by_channel = self.is_per_channel or change == PER_CHANNEL
        return (
            "from executorch.backends.qualcomm.quantizer.quantizer import QuantDtype\n"
            f"options = dict(is_conv_per_channel={by_channel}, is_linear_per_channel={by_channel})\n"
            f"quantizer.set_default_quant_config(QuantDtype.use_{16 if change == SIXTEEN_BITS else 8}a8w, **options)"
        )


_BY_BACKEND: dict[str, type[Recipe]] = {
    xnnpack.BACKEND.name: _ForXnnpack,
    ethos_u.BACKEND.name: _ArmQuantizer,
    qualcomm.BACKEND.name: _QnnQuantizer,
    CPU: _XnnpackQuantizer,  # which is what ExecuTorch's guides use for its own kernels too
}


def recipe_of(sensitivity: Sensitivity, backends: set[str]) -> Recipe:
    quantizers, measurements = sensitivity.model.quantizers, sensitivity.measurements
    grids = [measurements[one][0].qparams for one in quantizers if one.kind == WEIGHT and measurements[one]]
    grids = [grid for grid in grids if grid.bits <= 8]  # not biases
    layers = {node for one in quantizers for needs in one.needs.values() for node in needs}
    kinds = {quantizer.kind for quantizer in quantizers}
    known = _BY_BACKEND.get(min(backends - {CPU}, default=CPU), Recipe)
    return (
        _Torchao if any(one.node.family.endswith("_affine") for one in quantizers if one.kind != STATIC) else known
    )(
        is_per_channel=any(grid.granularity != "tensor" for grid in grids),
        is_dynamic=DYNAMIC in kinds and STATIC not in kinds,
        weight_range=(grids[0].lowest, grids[0].highest) if grids else (-127, 127),
        only_linears=all(node.info.left_factor for node in layers),
    )


def _listed(layers: list[str]) -> str:
    return "keep_float = {\n" + "".join(f"    {layer!r},\n" for layer in layers) + "}\n"

"""Code that turns off an optimizer of the exporter or of ONNX Runtime, or keeps nodes off a provider."""

from collections.abc import Iterator
from typing import Any

from inspector.ir.change import Change, Fault, Point
from inspector.targets.on_onnxruntime.providers import accelerator_of
from inspector.targets.toolchain import guilty_passes

_NEW_OPTIONS = """\
# For onnxruntime.InferenceSession(..., sess_options=sess_options).
import onnxruntime
sess_options = onnxruntime.SessionOptions()
"""


def workarounds(options: dict[str, Any], faults: list[Fault]) -> Iterator[Change]:
    steps = {fault.step for fault in faults}
    if passes := guilty_passes(faults, "runtime optimizer"):
        disabled = sorted({*options.get("disabled_optimizers", ()), *passes})
        code = "# For onnxruntime.InferenceSession(..., disabled_optimizers=disabled_optimizers)."
        code += f"\ndisabled_optimizers = {disabled!r}"
        yield Change(f"{' and '.join(disabled)} off", Point.TOOLCHAIN, code, setting="disabled_optimizers")
    if "exporter optimizer" in steps:  # it has no switch for one rule
        code = "# For torch.onnx.export(..., optimize=optimize).\noptimize = False"
        yield Change("exporter's optimizer off", Point.TOOLCHAIN, code)
    if "sess_options" in options:  # they cannot be copied, and the user's own must stay as they are
        return
    nodes = list(dict.fromkeys(fault.node for fault in faults if fault.node))
    if nodes and accelerator_of(options):
        # It takes each node whose name has one of these in it. torch's exporter names a node after the program's.
        rule = f"cpu({','.join(nodes)})"
        code = f'sess_options.add_session_config_entry("session.name_based_layer_assignment", {rule!r})'
        yield Change("off the provider", Point.TOOLCHAIN, _NEW_OPTIONS + code, tuple(nodes))
    if "runtime optimizer" in steps and not passes:
        code = "sess_options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL"
        yield Change("runtime's optimizer off", Point.TOOLCHAIN, _NEW_OPTIONS + code)

"""What to do about a faulty kernel, by its cause."""

from dataclasses import dataclass

from inspector.backends.registry import target_for

_REPORT = "report it with the test that repro writes"
_CHECK_THE_RECORD = "check that the program has the record's weights"
_CHECK_THE_TARGET = "check that the target reads this layer's weights and arguments as they are"


@dataclass(frozen=True)
class Remedy:
    text: str
    points_to_repro: bool = False  # it ends by saying to report the fault with the test that `repro` writes


def _then_report(advice: str) -> Remedy:
    return Remedy(f"{advice}; {_REPORT}", points_to_repro=True)


_REMEDIES = {
    "NaN handling": _then_report("keep NaN and Inf away from this operator, or run it on another backend"),
    "dim order ignored": _then_report("make its tensors contiguous, with .contiguous() or contiguous example inputs"),
    "integer semantics": _then_report("write the rounding out with other operators, or run it on another backend"),
    "cancellation": _then_report("subtract the mean before this operator"),
    "missing clamp": _then_report("the activation was lost, most likely when it was fused with the layer before"),
    "int8 saturation": Remedy(
        "x86 CPUs without VNNI do that. Quantize the weights to 7 bits, as reduce_range=True does, or to uint8"
    ),
    "overflow": Remedy("keep this layer in a wider type, or rescale what it reads"),
    "saturating sum": Remedy("keep this sum in float32, or scale its terms down and add them in parts"),
    "shifted rows": _then_report("give this operator a tensor of another rank, such as with unsqueeze(0)"),
    "reduced precision": Remedy("if the backend is meant to compute in that type, state it as the precision"),
    "stale data": _then_report("look for a missing synchronisation or cache flush around it"),
}


BY_MODULES = Remedy("write this module's code another way, or keep it off the target, and report it with its inputs")


def remedy_for(cause: str, is_own: bool) -> Remedy:
    """`is_own` if we ran the model ourselves, so that there is no record to doubt."""
    first_check = _CHECK_THE_TARGET if is_own else _CHECK_THE_RECORD
    return _REMEDIES.get(cause) or Remedy(f"{first_check}; if it does, {_REPORT}", points_to_repro=True)


def with_step_known(remedy: str) -> str:
    """Once a step of the toolchain is shown to be at fault, there is no need to ask what the target read."""
    if remedy.startswith(_CHECK_THE_TARGET):
        return _then_report("repair looks for a way round it").text
    return remedy


def narrowing_remedy(backend: str | None) -> Remedy:
    """For a fault that may lie in any of a delegate's many layers."""
    return Remedy(f"narrow it down with inspector.locate(model, inputs, on={target_for(backend)})")

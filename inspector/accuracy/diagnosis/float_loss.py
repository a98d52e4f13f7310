"""What a quantized model has lost. A diagnosis holds the device against the quantized graph, which cannot show that."""

from dataclasses import dataclass

from inspector.accuracy.diagnosis.explanation import Explanations
from inspector.accuracy.real_float import RealFloat


@dataclass(frozen=True)
class FloatLoss:
    error: float | None  # the largest relative error of an output against the real float model's, if that is known


def float_loss(explanations: Explanations) -> FloatLoss | None:
    """None for a model that is not quantized. Without the real float model of every quantized method, it is unknown."""
    recording = explanations.results.recording
    quantized = [run for run in recording.runs if run.graph and run.graph.is_quantized]
    if not quantized:
        return None
    real, losses = RealFloat(explanations.results), []
    for method in dict.fromkeys(run.method for run in quantized):
        runs = [run.number for run in quantized if run.method == method and run.has_values]
        losses.append(real.device_loss(run for run in runs if not _has_foreign_tensors(explanations, run)))
    known = [loss for loss in losses if loss is not None]
    return FloatLoss(max(known) if len(known) == len(losses) else None)


def _has_foreign_tensors(explanations: Explanations, run: int) -> bool:
    suspicion = explanations.of(run).suspicion
    return suspicion is not None and suspicion.voids_run

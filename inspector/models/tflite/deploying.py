"""Puts a .tflite model on a target, and makes the first capture of it."""

import os
from dataclasses import replace
from typing import Any

from inspector.exceptions import InspectorError, option
from inspector.ir.file_inputs import bound, runs_of
from inspector.ir.graph import Values
from inspector.models.file_function import AdaptedFunction, Style
from inspector.models.model import ChooseTaps, Deployment
from inspector.models.running import Pace, capture_with_taps
from inspector.models.tflite.model import TfliteModel
from inspector.targets.runner import Target
from inspector.tflite.files import FlatModel, pack, read_content, unpack
from inspector.tflite.signatures import Signature, signatures, with_first

_DEFAULT = "serving_default"


def deploy(
    model: str | os.PathLike[str] | bytes,
    inputs: Any,
    target: Target,
    pace: Pace,
    choose: ChooseTaps | None,
    signature_key: str | None,
) -> Deployment:
    content, name = read_content(model)
    flat, given = unpack(content, name), runs_of(inputs)
    every = signatures(flat)
    signature, runs = _chosen(flat, every, signature_key, given, name)
    if signature is not every[0] or signature.subgraph:
        flat = with_first(flat, signature)
        content = pack(flat)
    tflite_model = TfliteModel.of(content, flat, name, runs)
    if others := [str(other.key) for other in every if other is not signature]:
        note = f"This is the signature {signature.key}. The file also has {', '.join(others)}, which did not run."
        tflite_model = replace(tflite_model, notes=(note,))
    adapted = _adapted(target, Style.of(given[0]))
    first = capture_with_taps(tflite_model, adapted, choose(tflite_model.graph) if choose else (), pace)
    return Deployment(first, tflite_model, adapted, adapt=lambda other: _adapted(other, Style.of(given[0])))


def _chosen(
    flat: FlatModel, every: list[Signature], key: str | None, given: list[Any], name: str
) -> tuple[Signature, list[Values]]:
    """Without a key it is the one that takes these inputs. Returns it with the inputs of its runs."""
    keys = ", ".join(signature.key for signature in every if signature.key)
    candidates = [signature for signature in every if key in (None, signature.key)]
    if not candidates:
        raise InspectorError(f"{name}: has no signature {key!r}, only {keys or 'its first subgraph'}")
    fitting, refusals = [], []
    for signature in candidates:
        label = f"{name}, signature {signature.key}" if len(every) > 1 else name
        try:
            fitting.append((signature, [bound(run, signature.declared(flat, label), label) for run in given]))
        except InspectorError as error:
            refusals.append(str(error))
    fitting = [fit for fit in fitting if fit[0].key == _DEFAULT] or fitting
    if len(fitting) > 1:
        raise InspectorError(
            f"{name}: these inputs fit the signatures {', '.join(str(fit[0].key) for fit in fitting)}; "
            f"choose one with {option('signature')}"
        )
    if not fitting:
        raise InspectorError("\n".join(refusals))
    return fitting[0]


def _adapted(target: Target, style: Style) -> Target:
    def adapted(content: bytes) -> Any:
        signature, function = signatures(unpack(content, "the model"))[0], target(content)
        return AdaptedFunction(function, signature.inputs, signature.outputs, style) if callable(function) else function

    return adapted

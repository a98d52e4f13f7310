"""What the reader of a repair should know beside its figure."""

import math
from collections.abc import Iterator

import pandas as pd

from inspector.exceptions import option
from inspector.quantization.two_files import TwoFiles
from inspector.render.text import counted, layer_list, number
from inspector.repairing.bench import Bench
from inspector.repairing.model_file import RepairableFile
from inspector.repairing.torch_model import RepairableModel, call_digest
from inspector.targets.calls import as_calls


def doubts(bench: Bench) -> Iterator[str]:
    if isinstance(bench.model, RepairableFile):
        yield from _of_a_file(bench, bench.model)
    elif isinstance(bench.model, RepairableModel):
        yield from _of_a_model(bench, bench.model)
    if bench.best.has_other_integers:
        yield "An integer output differs from the reference's. The error leaves it out, so judge it with a metric."
    if not bench.unseen:
        yield (
            f"No input was left unseen, so the figure is from the {counted(len(bench.seen), 'input')} that the search "
            f"used. Give others as {option('check_inputs')}."
        )


def _of_a_model(bench: Bench, model: RepairableModel) -> Iterator[str]:
    if model.has_nested_tensors and model.half_type:
        yield "Each TransformerEncoder was measured with use_nested_tensor = False."
    calibrated = set(map(call_digest, as_calls(model.calibration, model.original))) if model.calibration else set()
    if count := sum(model.digests[run] in calibrated for run in bench.unseen):
        yield (
            f"The quantizer was calibrated on {count} of the {len(bench.unseen)} inputs that check it. "
            f"Give others as {option('check_inputs')}."
        )


def _of_a_file(bench: Bench, file: RepairableFile) -> Iterator[str]:
    if file.files is None:
        if file.is_narrow:
            yield (
                "The file is quantized or in a half type, and was held only against itself. "
                f"To repair what it loses against the float file, give that as {option('float_model')}."
            )
        return
    if 1 <= min(bench.baseline.errors.values(), default=0) < math.inf:
        yield "As it is, the file has more error than signal. Check that both files have the same weights."
    if not file.is_onnx and not bench.will_do(bench.best):
        yield _what_to_change(bench, file.files)


def _what_to_change(bench: Bench, files: TwoFiles) -> str:
    """We cannot write a .tflite file, so this is only predicted."""
    error = None if bench.goal.has_metric else bench.goal.bound(bench.seen)
    rows = files.suggest_float(error, None, pd.DataFrame({"unit": []}))
    if rows.empty:
        return "No layers in float are predicted to help. Calibrate on other inputs, or try dynamic quantization."
    return (
        f"Quantize the model again with these layers in float: {layer_list(rows['layer'].tolist())}. That was not run, "
        f"and is predicted to leave a relative error of {number(rows['output_error'].iloc[-1])}. "
        "suggest_quantization, on a capture of this file, has code for ai-edge-quantizer."
    )

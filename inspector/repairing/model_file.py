"""Builds an .onnx or a .tflite model with a fix."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from inspector.exceptions import InspectorError, option
from inspector.ir.change import Change, Fault, Fix, Point
from inspector.ir.graph import HALF_TYPES, ONNX
from inspector.locating.step import Step
from inspector.locating.trials import Subject
from inspector.models.deploying import deploy
from inspector.models.running import Pace
from inspector.numerics.metrics import digest
from inspector.numerics.user_metric import NamedInputs, Sample
from inspector.quantization.two_files import TwoFiles
from inspector.repairing.decomposing import inlined_functions
from inspector.repairing.repairable import Built, Repairable, changed_target, workarounds_of
from inspector.targets.runner import Target


class RepairableFile(Repairable):
    """The reference is the file's own oracle, or else the float file's."""

    def __init__(self, subject: Subject, float_model: Any, target: Target, pace: Pace) -> None:
        self._subject, self._target = subject, target
        deployment = deploy(subject.model, subject.inputs, target, pace, signature=subject.signature)
        assert deployment.model is not None
        self.model, self._adapt = deployment.model, deployment.adapt
        self.session = Step(deployment.first, frozenset(), None, None).session
        self.float_model, self.files = float_model, None
        self.is_onnx = self.model.graph.operators == ONNX
        runs = range(len(self.model.calls))
        if float_model is None:
            expected = [self.session.results().reference(run).outputs for run in runs]
        else:
            with self.session.quantization(float_model) as analysis:
                assert isinstance(analysis, TwoFiles)
                self.files, expected = analysis, [analysis.float_outputs(run) for run in runs]
        if unknown := [output for outputs in expected for output in outputs if not torch.is_tensor(output)]:
            raise InspectorError(
                f"the model's outputs have no reference ({unknown[0].reason}); "
                "supply any missing operator with inspector.extend.register_operator"
            )
        self.is_narrow = self.model.graph.is_quantized or not self.model.graph.dtypes.isdisjoint(HALF_TYPES)
        if self.is_narrow and not self.files and any(one.isinf().any() for outputs in expected for one in outputs):
            raise InspectorError(
                f"the file overflows in its own types; give the file that it was made from as {option('float_model')}"
            )
        given = self.model.tensors.inputs
        self.samples = [Sample(NamedInputs.of(given[run]), expected[run], list) for run in runs]
        self.digests = [digest(list(inputs.values())) for inputs in given]

    def content(self, fix: Fix) -> Any:
        """A copy of what a target takes, as the fix leaves it."""
        floating = self.files.float_file.content if self.files else None
        return fix.run(Point.MODEL, model=self.model.with_taps(()).content, float_model=floating)["model"]

    def build(self, fix: Fix) -> Built:
        content = self.content(fix)
        nbytes = _weight_bytes(content) if self.is_onnx else len(content)
        runner = changed_target(self._target, fix)(content)
        adapted = self._adapt(lambda _: runner)(content)
        return Built(runner, partial(self._results, adapted), adapted, self.model.calls[0], nbytes)

    def for_locate(self, fix: Fix, runs: list[int]) -> tuple[Subject, Target]:
        inputs = [self._subject.inputs[run] for run in runs]
        return Subject(self.content(fix), inputs, self._subject.signature), changed_target(self._target, fix)

    def workarounds(self, fix: Fix, faults: list[Fault]) -> Iterator[Change]:
        if own := workarounds_of(changed_target(self._target, fix)):
            yield from own.changes(faults)
        if self.is_onnx:
            yield from inlined_functions(self.model.graph, faults)

    def _results(self, function: Any, run: int) -> list[torch.Tensor]:
        """Quantized ones as real numbers, if they are held against a float file."""
        outputs: list[torch.Tensor] = self.model.calls[run].copy().of(function)
        return self.files.as_floats(outputs) if self.files else outputs


def _weight_bytes(model: Any) -> int:
    """Protobuf cannot tell the size of a model of over 2 GB."""
    from onnx.helper import tensor_dtype_to_np_dtype

    from inspector.onnx.files import all_tensors

    return sum(math.prod(one.dims) * tensor_dtype_to_np_dtype(one.data_type).itemsize for one in all_tensors(model))

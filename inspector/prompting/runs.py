"""Turns a model and its prompts into modules with ordinary inputs, and their captures into one."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from inspector.exceptions import InspectorError, warn
from inspector.ir.trace import loaded
from inspector.models.deploying import deploy
from inspector.models.running import Pace
from inspector.models.torch.copying import copy_module
from inspector.models.torch.deploying import uncompiled
from inspector.numerics.metrics import relative_error
from inspector.prompting.generating import Text, texts_of
from inspector.prompting.modules import decoder_of, encoder_of
from inspector.prompting.prompt import Prompt, prompts_in
from inspector.render.text import reason
from inspector.runtimes.captures.capture import Capture
from inspector.runtimes.captures.joining import joined
from inspector.targets.on_torch import TorchTarget
from inspector.targets.quantizing import QuantizingTarget
from inspector.targets.runner import Target

Runs = list[dict[str, torch.Tensor]]
MakeCapture = Callable[[Any, Any, Target], Capture]  # of a model, its inputs and a target

ENCODER, DECODER = "encoder", "decoder"
# How far a static cache may move the logits. It only changes the order of sums, which a half type feels.
_SAME_LOGITS = {torch.float16: 0.03, torch.bfloat16: 0.2}
_SAME_IN_FLOAT32 = 1e-3
_WIDENED = "The target cannot run bfloat16, so the model was run there in float32, which holds its weights exactly."


class Prompted:
    """A model of Transformers with the texts that it writes, on a target."""

    def __init__(self, model: Any, prompts: list[Prompt], target: Target | None = None) -> None:
        self._model, self._target, self.notes = _generating(model), target, tuple[str, ...]()
        calibration = prompts_in(target.calibration) if isinstance(target, QuantizingTarget) else []
        if isinstance(target, QuantizingTarget) and not calibration:
            raise InspectorError("with a Prompt for the inputs, calibration must be a list of prompts too")
        self.texts, self._calibration = texts_of(self._model, prompts), texts_of(self._model, calibration)
        self._cache_length = max(text.tokens.shape[1] for text in (*self.texts, *self._calibration))
        self._check_against_generate(self.texts[0])
        if target is not None and self._model.dtype == torch.bfloat16 and _lacks_bfloat16(target):
            self._model, self.notes = copy_module(self._model).float(), (_WIDENED,)
            warn(_WIDENED.removesuffix("."))

    def in_one_module(self) -> tuple[torch.nn.Module, list[Runs], Any]:
        """Returns the module, each text's runs and the target. An encoder is part of every run."""

        def runs_of(text: Text) -> Runs:
            return text.runs() if text.source is None else text.runs(encoder_input=self._typed(text.source))

        module = decoder_of(self._model, self._cache_length, with_encoder=True)
        return module, list(map(runs_of, self.texts)), self._calibrated_on(runs_of)

    def capture(self, make: MakeCapture) -> Capture:
        """An encoder is a method of its own, as on a device. The decoder gets what that gave on the target."""
        if not self._model.config.is_encoder_decoder:
            module, by_text, target = self.in_one_module()
            return self._with_texts(make(module, [run for own in by_text for run in own], target))

        def sources(text: Text) -> Runs:
            return [{"encoder_input": self._typed(text.source)}]

        inputs = [run for text in self.texts for run in sources(text)]
        encoded = make(encoder_of(self._model), inputs, self._calibrated_on(sources))
        runs: Runs = []
        for text, run, expected in zip(self.texts, encoded.runs, encoded.tensors().expected, strict=False):
            if run.failure or run.outputs[0].shape != expected[0].shape:
                return replace(encoded, notes=(*encoded.notes, "The decoder was not run, as the encoder failed."))
            runs += text.runs(encoder_hidden_states=self._typed(loaded(run.outputs[0])))
        decoder = decoder_of(self._model, self._cache_length, with_encoder=False)
        decoded = make(decoder, runs, self._calibrated_on(self._decoder_runs))
        return joined({ENCODER: encoded, DECODER: self._with_texts(decoded)})

    def _with_texts(self, capture: Capture) -> Capture:
        generated = dict(enumerate(step for text in self.texts for step in text.steps))
        tensors = replace(capture.tensors(), generated=generated)
        return replace(capture, tensors=lambda: tensors, notes=(*self.notes, *capture.notes))

    def _calibrated_on(self, runs_of: Callable[[Text], Runs]) -> Any:
        if not isinstance(self._target, QuantizingTarget):
            return self._target
        return replace(self._target, calibration=[run for text in self._calibration for run in runs_of(text)])

    def _decoder_runs(self, text: Text) -> Runs:
        """With what the model's own encoder gives."""
        if text.source is None:
            return text.runs()
        with torch.no_grad():
            return text.runs(encoder_hidden_states=copy_module(encoder_of(self._model))(self._typed(text.source)))

    def _typed(self, tensor: Any) -> torch.Tensor:
        typed: torch.Tensor = tensor.to(self._model.dtype) if tensor.is_floating_point() else tensor
        return typed

    def _check_against_generate(self, text: Text) -> None:
        """The module with the static cache stands in for the user's model, so it must give what that does."""
        remedy = "give your own step function as the model, with a list of its inputs"
        try:
            decoder = decoder_of(self._model, self._cache_length, with_encoder=False)
            with torch.no_grad():
                logits = [decoder(**run).flatten().float() for run in self._decoder_runs(text)]
        except InspectorError:
            raise
        except Exception as error:  # the model may raise any kind
            raise InspectorError(f"the model does not run with a static cache: {reason(error)}; {remedy}") from error
        allowed = _SAME_LOGITS.get(self._model.dtype, _SAME_IN_FLOAT32)
        for number, (ours, step) in enumerate(zip(logits, text.steps, strict=True)):
            if (distance := relative_error(ours, step.logits)) > allowed:
                raise InspectorError(
                    f"with a static cache, the model's logits are {distance:.2g} off those of its generate() in step "
                    f"{number}; {remedy}"
                )


def captured(model: Any, inputs: Any, target: Target, make: MakeCapture) -> Capture:
    """Has `make` capture the model, or each of its methods if the inputs are prompts."""
    prompts = prompts_in(inputs)
    if not prompts:
        return make(model, inputs, target)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Mutation on a buffer")  # ExecuTorch's, of our own cache
        return Prompted(model, prompts, target).capture(make)


def _generating(model: Any) -> Any:
    module: Any = uncompiled(model) if isinstance(model, torch.nn.Module) else model
    if not (hasattr(module, "can_generate") and module.can_generate()):
        raise InspectorError(
            f"a Prompt is for a model of Transformers that can generate, and this is a {type(module).__name__}; "
            "load it with a class such as AutoModelForCausalLM, or give its own inputs"
        )
    if any(part.training for part in module.modules()):
        raise InspectorError("the model is in training mode, in which dropout changes its text; call model.eval()")
    return module if module.device.type == "cpu" else copy_module(module).cpu()


def _lacks_bfloat16(target: Target) -> bool:
    """Many checkpoints load in that type, which ONNX Runtime's CPU provider, for one, has no kernels for."""

    def runs_in(dtype: torch.dtype) -> bool:
        layer, inputs = torch.nn.Linear(8, 8, device="meta", dtype=dtype), torch.ones(1, 2, 8, dtype=dtype)
        torch.nn.utils.vector_to_parameters(torch.ones(72, dtype=dtype), layer.to_empty(device="cpu").parameters())
        try:
            return not deploy(layer, inputs, target, Pace()).first.runs[0].failure
        except InspectorError:
            return False

    if isinstance(target, TorchTarget | QuantizingTarget):
        return isinstance(target, QuantizingTarget)  # PT2E's observers take float32
    return not runs_in(torch.bfloat16) and runs_in(torch.float32)

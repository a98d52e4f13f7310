"""What `repair` does for a language model with prompts: its runs, its measure and its table of tokens."""

from typing import Any

import torch

from inspector.exceptions import InspectorError, option
from inspector.profiling.phases import phase_of
from inspector.prompting.prompt import Prompt, prompts_in, rows_of
from inspector.prompting.runs import Prompted
from inspector.repairing.repairable import Built
from inspector.targets.runner import Target
from inspector.tokens.generation import Generation
from inspector.tokens.scores import compare_scores


class PromptedRuns:
    """One change must serve an encoder and its decoder, so they are one module here."""

    def __init__(self, model: Any, prompts: list[Prompt], checks: list[Any], target: Target) -> None:
        if checks and not prompts_in(checks):
            raise InspectorError(f"with a Prompt for the inputs, {option('check_inputs')} must be prompts too")
        prompted = Prompted(model, prompts + checks, target)
        module, by_text, target = prompted.in_one_module()
        count = sum(len(rows_of(prompt, str(module.main_input_name))) for prompt in prompts)
        inputs, check_inputs = ([run for runs in part for run in runs] for part in (by_text[:count], by_text[count:]))
        self.arguments, self.notes = (module, inputs, check_inputs, target), prompted.notes
        self._steps = list(
            zip(inputs + check_inputs, (step for text in prompted.texts for step in text.steps), strict=True)
        )

    def generation(self, built: Built) -> Generation:
        rows, given = [], {}
        for run, (inputs, step) in enumerate(self._steps):
            tokens, position = inputs["input_ids"], int(inputs["cache_position"][0])
            row = {"run": run, "position": position, "tokens": tokens.numel(), "phase": phase_of(tokens.numel())}
            (logits,) = built.results(run)
            rows.append(row | compare_scores(logits, step.logits[None, None], tuple(tokens.shape), -1, step.bias))
            given[run] = tokens.flatten().tolist()
        return Generation.of("generate", rows, given)


def kl_divergence(logits: torch.Tensor, reference: torch.Tensor, inputs: Any) -> float:
    """A relative error says little of logits. GPT-2's are all near -100, so 1% of them changes any token."""
    ours, theirs = (side.double().flatten().log_softmax(0) for side in (logits, reference))
    return float((theirs.exp() * (theirs - ours)).where(theirs.isfinite(), 0).sum().clamp(min=0))

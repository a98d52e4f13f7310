"""Has the user's model write its own text. Every target is then given those very tokens."""

import copy
from dataclasses import dataclass
from typing import Any

import torch

from inspector.exceptions import InspectorError
from inspector.io.silence import silence
from inspector.ir.language import Generated
from inspector.models.running import own_random_state
from inspector.models.torch.copying import copy_module
from inspector.prompting.prompt import Prompt, rows_of
from inspector.render.text import reason


@dataclass(frozen=True)
class Text:
    """What `generate` made of one row of a prompt."""

    source: torch.Tensor | None  # the encoder's input
    tokens: torch.Tensor  # that the decoder is given: all but the last one chosen
    steps: list[Generated]  # the prefill's, and then each decode step's

    def runs(self, **context: torch.Tensor) -> list[dict[str, torch.Tensor]]:
        """The decoder's inputs, each with the `context`."""
        length = self.tokens.shape[1]
        ends = range(length - len(self.steps) + 1, length + 1)
        return [
            {"input_ids": self.tokens[:, start:end].clone(), "cache_position": torch.arange(start, end), **context}
            for start, end in zip([0, *ends], ends, strict=False)
        ]


def texts_of(model: Any, prompts: list[Prompt]) -> list[Text]:
    """A prompt that is listed again is not generated again."""
    writer: Any = copy_module(model)  # generate keeps its cache on the model
    writer.generation_config = copy.copy(model.generation_config)
    writer.generation_config.forced_eos_token_id = None  # it would end the text where we only stop looking
    written = {
        prompt: [_generated(writer, row, prompt.steps) for row in rows_of(prompt, model.main_input_name)]
        for prompt in dict.fromkeys(prompts)
    }
    return [text for prompt in prompts for text in written[prompt]]


def _generated(model: Any, row: torch.Tensor, steps: int) -> Text:
    """The likeliest token is taken each time. The model's other settings hold, such as tokens that it suppresses."""
    given = row.to(model.device, model.dtype if row.is_floating_point() else None)
    mask = {} if row.is_floating_point() else {"attention_mask": torch.ones_like(given)}
    try:
        with torch.no_grad(), own_random_state(), silence():
            output = model.generate(
                given,
                **mask,
                max_new_tokens=steps + 1,
                do_sample=False,
                num_beams=1,
                num_return_sequences=1,
                return_dict_in_generate=True,
                output_logits=True,
                output_scores=True,
            )
    except Exception as error:  # the model may raise any kind
        raise InspectorError(
            f"the model's own generate() fails on the prompt: {reason(error)}; "
            "give tokens from its own tokenizer, and no more of them and of steps than it has positions"
        ) from error
    generated = [
        Generated(logits[0].cpu(), (scores - logits)[0].nan_to_num(0, torch.inf, -torch.inf).cpu())
        for logits, scores in zip(output.logits, output.scores, strict=True)
    ]
    return Text(given.cpu() if model.config.is_encoder_decoder else None, output.sequences[:, :-1].cpu(), generated)

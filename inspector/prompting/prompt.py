"""`Prompt`: what a user gives in place of a language model's inputs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from inspector.exceptions import InspectorError

_MASK = "attention_mask"


@dataclass(frozen=True, eq=False)
class Prompt:
    """Stands for a prefill and `steps` decode steps with a cache, for a model of Transformers that can `generate`.

    Args:
        token_ids: a list or a tensor of them, or all that a tokenizer returned. For a model that listens or looks,
            what its processor returned. Each row of a batch is run by itself, without its padding.
        steps: how many tokens are fed back after the prefill. There are fewer if the model ends its text.
    """

    token_ids: Any
    steps: int = 20

    def __post_init__(self) -> None:
        if isinstance(self.steps, bool) or not isinstance(self.steps, int) or self.steps < 0:
            raise InspectorError(f"steps is {self.steps!r}; give the number of decode steps, from 0 up")
        if isinstance(self.token_ids, str):
            raise InspectorError("a Prompt takes token ids, and this is text; give tokenizer(text)")


def prompts_in(inputs: Any) -> list[Prompt]:
    """Empty if the inputs are ordinary ones."""
    given = tree_leaves(inputs)
    prompts = [one for one in given if isinstance(one, Prompt)]
    if prompts and len(prompts) < len(given):
        raise InspectorError("the inputs mix prompts with a model's own arguments; give a list of only one kind")
    return prompts


def rows_of(prompt: Prompt, input_name: str) -> list[torch.Tensor]:
    """Returns a batch of one for each row. `input_name` is the model's name for its main input."""
    given = dict(prompt.token_ids) if isinstance(prompt.token_ids, Mapping) else {input_name: prompt.token_ids}
    if input_name not in given:
        raise InspectorError(f"the model takes {input_name}, and the prompt has only {', '.join(given) or 'nothing'}")
    # Some tokenizers give every token the type 0, which a model with a cache does not ask for.
    if others := given.keys() - {input_name, _MASK, "token_type_ids"}:
        raise InspectorError(f"a Prompt passes only {input_name} on, and this one also has {', '.join(sorted(others))}")
    if input_name != "input_ids":
        return [_features(row, input_name) for row in _batch(given[input_name], dimensions=2)]
    rows = _batch(given[input_name], dimensions=1)
    if _MASK in given:
        masks = _batch(given[_MASK], dimensions=1)
        if [mask.shape for mask in masks] != [row.shape for row in rows]:
            raise InspectorError(f"the prompt's {_MASK} has another shape than its input_ids")
        rows = [row[mask.bool()] for row, mask in zip(rows, masks, strict=True)]
    return [_tokens(row) for row in rows]


def _batch(value: Any, dimensions: int) -> list[torch.Tensor]:
    """A value with no more than so many `dimensions` is one row. The rows of a list may differ in length."""
    try:
        rows = [torch.as_tensor(row).cpu() for row in value]
        return rows if rows and rows[0].ndim >= dimensions else [torch.as_tensor(value).cpu()]
    except (TypeError, ValueError, RuntimeError):
        raise InspectorError(
            f"the prompt is a {type(value).__name__} that makes no tensor; give token ids, or what a tokenizer returned"
        ) from None


def _tokens(row: torch.Tensor) -> torch.Tensor:
    if not row.numel():
        raise InspectorError("the prompt is empty; give at least one token")
    if row.ndim != 1 or row.is_floating_point():
        raise InspectorError(f"the model takes token ids, and the prompt has {row.dtype} of shape {list(row.shape)}")
    return row.long()[None]


def _features(row: torch.Tensor, input_name: str) -> torch.Tensor:
    if not row.is_floating_point():
        raise InspectorError(f"the model takes {input_name}, not token ids; give what its processor returned")
    return row[None]

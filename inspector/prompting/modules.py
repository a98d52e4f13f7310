"""A model of Transformers as modules that can be exported. Their layers keep the names that they have in the model."""

import copy
from typing import Any

import torch

from inspector.io.extras import optional_module
from inspector.models.torch.copying import copy_module

# Without positions and a mask, these make a size of the cache's length, which cannot be exported. The others get no
# mask, since XNNPACK's quantizer makes floats of the indices into it.
_NEED_POSITIONS = ("opt", "biogpt")


def decoder_of(model: Any, cache_length: int, with_encoder: bool) -> torch.nn.Module:
    """Returns a copy of the model that takes the next tokens and their positions, and returns the last one's logits.

    Its cache is the static one of Transformers' export helper. The helper itself is of no use as a wrapper: it renames
    every layer, works only with a strict export, and leaves out what T5 and BART do to their logits.
    """
    decoder: Any = copy_module(model)
    cache = _static_cache(decoder, cache_length)
    if model.config.is_encoder_decoder and not with_encoder:
        stand_in: Any = torch.nn.Module()
        stand_in.config = model.get_encoder().config
        decoder.set_submodule(_encoder_path(model), stand_in)
    for index, layer in enumerate(cache.layers):
        decoder.register_buffer(f"key_cache_{index}", layer.keys.clone(), persistent=False)
        decoder.register_buffer(f"value_cache_{index}", layer.values.clone(), persistent=False)
        layer.keys = layer.values = layer.cumulative_length = None
    decoder.empty_cache, decoder.cache_length = cache, cache_length
    decoder.last_only = {"logits_to_keep": 1} if model._supports_logits_to_keep() else {}  # noqa: SLF001
    decoder.__class__ = type(type(model).__name__, (_Stepping, type(model)), {"__module__": type(model).__module__})
    return decoder  # type: ignore[no-any-return]


def encoder_of(model: Any) -> torch.nn.Module:
    """Returns a module with the model's own encoder in it, and nothing else."""
    return _Encoding(model.get_encoder(), _encoder_path(model)).train(model.training)


class _Stepping:
    """It goes before a model's own class. Position 0 starts a new text, as the causal mask hides all that follows."""

    def forward(
        self: Any,
        input_ids: torch.Tensor,
        cache_position: torch.Tensor,
        encoder_hidden_states: torch.Tensor | None = None,
        encoder_input: torch.Tensor | None = None,
    ) -> Any:
        cache = _cache_on_buffers(self, cache_position[0])
        if encoder_input is not None:
            encoder_hidden_states = self.get_encoder()(encoder_input)[0]
        given: dict[str, Any] = {"input_ids": input_ids, "cache": cache}
        if self.config.model_type in _NEED_POSITIONS:
            everything = input_ids.new_ones(1, self.cache_length)
            given |= {"position_ids": cache_position[None], "attention_mask": everything}
        if encoder_hidden_states is not None:
            transformers = optional_module("transformers", "transformers")
            given = {
                "decoder_input_ids": input_ids,
                "encoder_outputs": transformers.modeling_outputs.BaseModelOutput(encoder_hidden_states),
                "cache": transformers.EncoderDecoderCache(cache, transformers.DynamicCache()),
            }
        return super().forward(**given, **self.last_only, use_cache=True).logits[:, -1:]  # type: ignore[misc]


class _Encoding(torch.nn.Module):
    def __init__(self, encoder: torch.nn.Module, path: str) -> None:
        super().__init__()
        self.path = path
        *parents, name = path.split(".")
        holder: torch.nn.Module = self
        for parent in parents:
            holder.add_module(parent, holder := torch.nn.Module())
        holder.add_module(name, encoder)

    def train(self, mode: bool = True) -> "_Encoding":
        self.training = mode  # the encoder is the user's own, and keeps its modes
        return self

    def forward(self, encoder_input: torch.Tensor) -> Any:
        return self.get_submodule(self.path)(encoder_input)[0]


def _encoder_path(model: Any) -> str:
    encoder = model.get_encoder()
    return next(path for path, module in model.named_modules() if module is encoder)  # type: ignore[no-any-return]


def _static_cache(model: Any, length: int) -> Any:
    helpers = optional_module("transformers.integrations.executorch", "transformers")
    stack = copy.copy(model.get_decoder() if model.config.is_encoder_decoder else model)
    stack.generation_config = copy.copy(model.generation_config)
    stack.generation_config.use_cache, stack.generation_config.cache_implementation = True, "static"
    return helpers.TorchExportableModuleWithStaticCache(stack, batch_size=1, max_cache_len=length).static_cache


def _cache_on_buffers(decoder: Any, position: torch.Tensor) -> Any:
    """Export and `to` put other tensors in place of a module's buffers, so the cache is given them anew in each run."""
    cache = copy.copy(decoder.empty_cache)
    cache.layers = [copy.copy(layer) for layer in cache.layers]
    for index, layer in enumerate(cache.layers):
        layer.keys, layer.values = getattr(decoder, f"key_cache_{index}"), getattr(decoder, f"value_cache_{index}")
        layer.cumulative_length, layer.device = position.clone(), position.device
    return cache

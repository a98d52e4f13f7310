"""Models for the campaigns: our own small ones, Transformers' architectures made small, and pretrained ones."""

import sys

import torch
import transformers
from cases import ROOT
from torch import nn
from torch.utils._pytree import tree_leaves

sys.path.insert(0, str(ROOT / "tests" / "support" / "capturing"))

import zoo

SENTENCE = "A fault in one layer of a deep model makes every layer after it wrong, so the first is hard to find."

_SIZES = {
    32: "hidden_size d_model n_embd embedding_size dim word_embed_proj_dim image_size",
    64: "intermediate_size d_ff ffn_dim hidden_dim encoder_ffn_dim decoder_ffn_dim n_inner",
    8: "head_dim d_kv rotary_dim patch_size",
    4: "num_attention_heads encoder_attention_heads decoder_attention_heads num_key_value_heads",
    2: "num_hidden_layers num_layers num_decoder_layers encoder_layers decoder_layers",
    1: "pad_token_id bos_token_id eos_token_id",
    128: "vocab_size",
    0.1: "initializer_range",
}


class FirstOutput(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return tree_leaves(self.model(x))[0]


def model_and_input(name: str, seed: int) -> tuple[nn.Module, torch.Tensor]:
    """A name with a slash is a pretrained model's."""
    torch.manual_seed(seed)
    if name in zoo.MODELS:
        model, [(x,)] = zoo.MODELS[name]()
        return model.eval(), x
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32) if "/" in name else _small(name)
    model.config.use_cache = False
    if model.config.is_encoder_decoder:
        model = model.get_encoder()
    if model.main_input_name == "pixel_values":
        size = 112 if "/" in name else 32
        x = nn.functional.interpolate(torch.randn(1, 3, size // 4, size // 4), size, mode="bicubic")
    elif "/" in name:
        x = transformers.AutoTokenizer.from_pretrained(name)(SENTENCE, return_tensors="pt").input_ids
    else:
        x = torch.randint(2, 128, (2, 12))
    return FirstOutput(model).eval(), x


def _small(name: str) -> nn.Module:
    default = transformers.AutoConfig.for_model(name)
    sizes = {default.attribute_map.get(key, key): size for size, keys in _SIZES.items() for key in keys.split()}
    settings = {key: size for key, size in sizes.items() if key in default.to_dict()}
    return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **settings))

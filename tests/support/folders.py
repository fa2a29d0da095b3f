"""Tiny random Hugging Face models, saved as users get them."""

import string

import torch
import transformers

WORDS = ["the", "film", "is", "good", "bad", "cafe", "play", "##ing", "##s", "中", ",", ".", "?"]
LETTERS = [mark + letter for letter in string.ascii_lowercase for mark in ("", "##")]
TOKENS = ["[UNK]", "[PAD]", "[SEP]", "[CLS]", "[MASK]", *dict.fromkeys(WORDS + LETTERS)]
POSITIONS = 24
_SETTINGS = {
    "vocab_size": len(TOKENS),
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 20,
    "max_position_embeddings": POSITIONS,
    "pad_token_id": 1,
    "eos_token_id": 2,
    "bos_token_id": 3,
}


def tokenizer():
    return transformers.BertTokenizer({token: index for index, token in enumerate(TOKENS)})


def randomized(model):
    """The usual initial weights are so small that a result would hardly depend on the input."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        is_scale = parameter.ndim == 1 and "bias" not in name
        parameter.data = 1 + 0.1 * noise if is_scale else 0.3 * noise
    return model.eval()


def save_text_model(folder, kind, head="", **settings):
    """Saves `AutoModel<head>` of this type with the tokenizer, and returns the model."""
    config = transformers.AutoConfig.for_model(kind, **_SETTINGS | settings)
    model = randomized(getattr(transformers, f"AutoModel{head}").from_config(config))
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return model


def outputs_of(model, text, pair=None, **how):
    inputs = tokenizer()(text, pair, return_tensors="pt", **how)
    if getattr(model.config, "type_vocab_size", 0) < 2:
        del inputs["token_type_ids"]
    with torch.no_grad():
        return model(**inputs)

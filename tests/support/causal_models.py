"""Tiny Hugging Face causal models, saved as folders."""

import json

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers


def numbered_words(size):
    """A tokenizer whose text shows its ids: token 7 is `w7`."""
    library = Tokenizer(models.WordLevel({f"w{index}": index for index in range(size)}, "w1"))
    library.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return library


def as_words(ids):
    return " ".join(f"w{index}" for index in ids)


def save_causal_model(folder, library, generation_config, positions=128):
    """Saves a GPT-2 with this tokenizer, and returns it as transformers loads it."""
    torch.manual_seed(0)
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": positions}
    config = transformers.GPT2Config(
        vocab_size=library.get_vocab_size(),
        initializer_range=0.4,
        tie_word_embeddings=False,
        bos_token_id=None,
        eos_token_id=None,
        **sizes,
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    library.save(str(folder / "tokenizer.json"))
    (folder / "generation_config.json").write_text(json.dumps(generation_config))
    return transformers.AutoModelForCausalLM.from_pretrained(folder).eval()


def generated_ids(model, ids, **settings):
    """The new tokens that transformers gives, without the end token."""
    prompt = torch.tensor([ids])
    new = model.generate(prompt, attention_mask=torch.ones_like(prompt), **settings)[0, len(ids) :]
    ends = settings.get("eos_token_id", model.generation_config.eos_token_id) or []
    return [token for token in new.tolist() if token not in ends]

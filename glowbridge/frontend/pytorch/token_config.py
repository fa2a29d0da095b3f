"""Reads the special tokens from a module's configuration, as Hugging Face models keep it."""

import torch

_KEYS = ("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id")


def token_config(module: torch.nn.Module) -> dict[str, object]:
    """Users often wrap such a model, so inner modules count too. The outermost one wins."""
    found: dict[str, object] = {}
    for part in module.modules():
        for config in (vars(part).get("generation_config"), vars(part).get("config")):
            for key in _KEYS:
                value = config.get(key) if isinstance(config, dict) else getattr(config, key, None)
                if value is not None:
                    found.setdefault(key, value)
    return found

"""Refuses a folder whose weights don't match its configuration.

transformers only logs this. It draws missing weights at random, and drops those left over.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from glowbridge.core.errors import ModelError
from glowbridge.core.wording import listing, spell_dims

# Earlier versions of transformers saved these, and today's work them out from the configuration.
_DERIVED = re.compile(
    r"(.*\.)?(masked_bias|causal_mask|inv_freq|cos_cached|sin_cached|position_ids|_float_tensor)"
)
# Training puts these beside the language model's own head, on the same hidden states.
_OTHER_HEAD = re.compile(r"v_head|value_head|multiple_choice_head|score|classifier|mtp")


def check_loading(model: torch.nn.Module, report: Mapping[str, Any], folder: Path) -> list[str]:
    """`report` is the loading information of `from_pretrained`. Returns notices."""
    buffers = {name for name, _ in model.named_buffers(remove_duplicate=False)}
    buffers |= {name.partition(".")[2] for name in buffers}  # as a base model saves them
    unused = sorted(
        key for key in report["unexpected_keys"] if not (key in buffers or _DERIVED.fullmatch(key))
    )
    heads = [key for key in unused if _OTHER_HEAD.fullmatch(key.partition(".")[0])]
    problems = {
        "missing from the weights": [*map(repr, sorted(report["missing_keys"]))],
        "not in the model that it describes": [repr(key) for key in unused if key not in heads],
        "of another shape": [
            f"{key!r} ({spell_dims(saved)} in the weights, {spell_dims(wanted)} in the model)"
            for key, saved, wanted in sorted(report["mismatched_keys"])
        ],
    }
    if lines := [f"  {problem}: {listing(keys)}" for problem, keys in problems.items() if keys]:
        heading = f"the weights in {folder} don't match its config.json:"
        remedy = "Use the config.json that was saved with them, or download the model again"
        raise ModelError("\n".join([heading, *lines, remedy]))
    names = listing(map(repr, heads), 4)
    return [f"the bundle gives the logits, and leaves out another head: {names}."] if heads else []

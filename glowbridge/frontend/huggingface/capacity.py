"""Decides how many tokens a decoder's key-value cache holds."""

from typing import Any

from glowbridge.core.errors import UsageError
from glowbridge.options import DEFAULT_CAPACITY


def capacity_of(model: Any, asked: int | None, usual: int | None = None) -> int:
    """`asked` is `--capacity`. `usual` is a length that the model was trained for, but can pass."""
    config = model.config.get_text_config()
    names = ("max_target_positions", "max_position_embeddings")
    limit: int | None = next(filter(None, (getattr(config, name, None) for name in names)), None)
    if asked is None:
        return min(filter(None, (limit, usual, DEFAULT_CAPACITY)))
    if limit and asked > limit:
        raise UsageError(
            f"--capacity {asked} is more than the {limit} positions that "
            f"{type(model).__name__} has; pass at most {limit}"
        )
    return asked

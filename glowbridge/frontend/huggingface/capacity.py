"""Decides how many tokens a model is compiled for, within the positions that it has."""

from typing import Any

from glowbridge.core.errors import UsageError
from glowbridge.options import DEFAULT_CAPACITY


def capacity_of(model: Any, asked: int | None, usual: int | None = None) -> int:
    """`asked` is `--capacity`. `usual` is a length that the model was trained for, but can pass."""
    if asked is None:
        return min(filter(None, (positions_of(model), usual, DEFAULT_CAPACITY)))
    check_positions(model, asked, f"--capacity {asked}")
    return asked


def check_positions(model: Any, tokens: int, flag: str) -> None:
    """Refuses the `flag` that asks for this many tokens, if the model can't take them."""
    if (positions := positions_of(model)) and tokens > positions:
        raise UsageError(
            f"{flag} is more than the {positions} positions that {type(model).__name__} has; "
            f"pass at most {positions}"
        )


def positions_of(model: Any) -> int | None:
    """The most tokens that the model has positions for, if it has a limit."""
    config = model.config.get_text_config()
    names = ("max_target_positions", "max_position_embeddings")
    count = next(filter(None, (getattr(config, name, None) for name in names)), None)
    if not isinstance(count, int) or count < 1:
        return None
    for path, part in model.named_modules():
        # RoBERTa and its relatives count positions from the one after the padding's.
        if path.endswith("position_embeddings") and getattr(part, "padding_idx", None) is not None:
            return int(count - part.padding_idx - 1)
    return count

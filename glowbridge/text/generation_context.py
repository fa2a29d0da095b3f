"""What the templates need to render a bundle's generating functions."""

from collections.abc import Sequence
from dataclasses import dataclass

from glowbridge.bundle.generation import AS_CONFIGURED, LONGEST_CONVERSATION, Settings
from glowbridge.bundle.manifest import Manifest, Tensor
from glowbridge.text.generation_config import define_rules
from glowbridge.text.plan import TextPlan
from glowbridge.text.tokenizer.tables import Tables


@dataclass(frozen=True)
class Cache:
    """A key-value cache, which gets one entry for each token."""

    tensor: Tensor
    length: Tensor  # the state that counts its entries
    entry_size: int


@dataclass(frozen=True)
class GenerationContext:
    settings: dict[str, str]  # the fields of `glowbridge_decoding`, in C++
    rules: dict[str, str]  # the fields of `Rules`
    caches: list[Cache]
    capacity: int  # of the caches, in tokens; 0 if there are none
    saved_inputs: list[Tensor]  # all else that tells one beam from another
    # The one state that counts the caches' entries, if that and the caches are all of the state.
    cache_length: Tensor | None
    chat: dict[str, str] | None  # the fields of `ChatTemplate`, if the bundle chats
    chat_overhead: int

    @property
    def conversation_size(self) -> int:
        """The tokens in a `NAME_conversation`: those of a full cache, and one that follows."""
        return (self.capacity or LONGEST_CONVERSATION) + 1


def generation_context(manifest: Manifest, plan: TextPlan, tables: Tables) -> GenerationContext:
    """Adds the arrays of the rules and the chat template to `tables`."""
    text, length = plan.text, plan.length
    assert text.generation is not None
    inputs = {tensor.name: tensor for tensor in manifest.inputs}
    caches = [
        Cache(tensor := inputs[state.input], inputs[state.length], tensor.nbytes // state.capacity)
        for state in manifest.states
        if state.length and state.capacity and length == 1
    ]
    saved: Sequence[str] = [state.input for state in manifest.states]
    if length > 1:  # The tokens of an unfinished step are only in the inputs.
        per_token = (name for name, role in text.roles.items() if role.kind != "encoder")
        saved = [*saved, text.tokens, *per_token]
    shared = {cache.tensor.name for cache in caches}
    others = [state for state in manifest.states if state.input not in shared]
    resumes = caches and len(others) == 1 and others[0].reset_offset is None
    capacity, rules = (manifest.capacity or 0) if caches else 0, text.generation.rules
    # A text whose length the caller leaves open ends when there is no more room, without an error.
    room = capacity or (LONGEST_CONVERSATION if plan.chat else 0)
    if room and (rules.max_length or plan.chat):
        rules = rules.model_copy(update={"max_length": min(rules.max_length or room, room)})
    return GenerationContext(
        settings=_fields(text.generation.settings),
        rules=define_rules(rules, text.stop_tokens, tables),
        caches=caches,
        capacity=capacity,
        saved_inputs=[inputs[name] for name in dict.fromkeys(saved) if name not in shared],
        cache_length=caches[0].length if resumes else None,
        chat=plan.chat.define(tables) if plan.chat else None,
        chat_overhead=plan.chat.overhead if plan.chat else 0,
    )


def _fields(settings: Settings) -> dict[str, str]:
    def literal(name: str, value: float) -> str:
        if name == "early_stopping":
            return f"GLOWBRIDGE_EARLY_STOPPING_{str(settings.early_stopping).upper()}"
        if name.endswith("_tokens") and value == AS_CONFIGURED:
            return "GLOWBRIDGE_AS_CONFIGURED"
        return f"{value!r}f" if isinstance(value, float) else str(value)

    return {name: literal(name, value) for name, value in settings.for_c().items()}

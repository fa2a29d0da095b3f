"""Puts a back end's blockers beside those that normalizing found."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from glowbridge.errors import BlockedError, Blocker
from glowbridge.network import Network, describe_layer
from glowbridge.normalize import Survey


@dataclass(frozen=True)
class BackEnd:
    """What can be asked of a back end without running a compiler."""

    title: str
    translate: Callable[[Network], object]  # raises BlockedError
    operators: Collection[str]  # those that it has in at least one form


def all_blockers(survey: Survey, back_end: BackEnd) -> list[Blocker]:
    found: list[Blocker] = []
    try:
        if survey.network.model.graph.outputs:
            back_end.translate(survey.network)
    except BlockedError as error:
        found += error.blockers
    found += [
        Blocker(
            describe_layer(node),
            f"{back_end.title} doesn't have this operator",
            "Replace it in the model with operators that it has",
        )
        for node in survey.unshaped
        if node.domain or node.op_type not in back_end.operators
    ]
    blamed = {blocker.subject for blocker in survey.blockers}
    return [*survey.blockers, *(blocker for blocker in found if blocker.subject not in blamed)]

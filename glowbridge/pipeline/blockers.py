"""Puts a back end's blockers beside those that normalizing found."""

from glowbridge.backends import Backend
from glowbridge.core.errors import BlockedError, Blocker
from glowbridge.graph.network import describe_layer
from glowbridge.normalize import Analysis


def all_blockers(analysis: Analysis, backend: Backend) -> list[Blocker]:
    found: list[Blocker] = []
    try:
        if analysis.network.model.graph.outputs:
            backend.check_network(analysis.network)
    except BlockedError as error:
        found += error.blockers
    found += [
        Blocker(
            describe_layer(node),
            f"{backend.TITLE} doesn't have this operator",
            "Replace it in the model with operators that it has",
        )
        for node in analysis.unshaped
        if node.domain or node.op_type not in backend.OPERATORS
    ]
    blamed = {blocker.subject for blocker in analysis.blockers}
    return [*analysis.blockers, *(blocker for blocker in found if blocker.subject not in blamed)]

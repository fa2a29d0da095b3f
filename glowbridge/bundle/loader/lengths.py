"""Makes the manifest's records of a bundle's run-time lengths, and gives each length its names."""

from collections.abc import Mapping, Sequence

from glowbridge.bundle.compiled import LengthSlot
from glowbridge.bundle.loader.mangling import length_names
from glowbridge.bundle.manifest import RunTimeLength
from glowbridge.graph.lengths import Extent
from glowbridge.graph.network import Network, shape_of


def length_records(
    network: Network, slots: Sequence[LengthSlot], bundle: str, tensors: Sequence[str]
) -> dict[int, RunTimeLength]:
    """Return the record of each slot, keyed by its extent. `tensors` keep their own C names."""
    extents = [slot.extent for slot in slots]
    given = {length.extent for length in network.lengths}
    names = length_names(bundle, tensors, [_stem(extent, network) for extent in extents])
    return {
        extent: RunTimeLength(
            name=repr(extent),
            low=max(extent.low, 0),
            high=int(extent),
            offset=slot.offset,
            is_input=extent in given,
            is_computed=any(length.is_computed for length in extent.lengths),
            macro=macro,
            accessor=accessor,
        )
        for slot, extent, (macro, accessor) in zip(slots, extents, names, strict=True)
        if isinstance(extent, Extent)
    }


def open_axes(shape: Sequence[int], records: Mapping[int, RunTimeLength]) -> dict[int, str]:
    """Return the name of the length along each open axis of a shape."""
    return {axis: records[n].name for axis, n in enumerate(shape) if isinstance(n, Extent)}


def _stem(extent: int, network: Network) -> str:
    """Return what a length is called in C: the user's name for it, or else its first output's."""
    if extent not in {length.extent for length in network.lengths}:
        for output in network.model.graph.outputs:
            if extent in (shape := shape_of(output)):
                is_only = len({n for n in shape if isinstance(n, Extent)}) == 1
                return str(output.name) if is_only else f"{output.name}_{shape.index(extent)}"
    return repr(extent)

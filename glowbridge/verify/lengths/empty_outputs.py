"""Checks the layers before a computed length, where that length is 0 on every input.

A detector finds nothing in noise, so its outputs show no fault in the network that scores the
boxes. A probe that outputs those scores does.
"""

from dataclasses import replace

from glowbridge.graph.loaded_model import LoadedModel
from glowbridge.verify.comparison.noise import NoiseEstimator
from glowbridge.verify.inputs.sampler import PATTERN_COUNT, Sampler
from glowbridge.verify.lengths.computed import defining_axes
from glowbridge.verify.localization import probes
from glowbridge.verify.references.engines import open_normalized
from glowbridge.verify.references.loading import Reference
from glowbridge.verify.report import Check
from glowbridge.verify.single_calls import check_calls


def check_before_empty_outputs(loaded: LoadedModel, rebuild: probes.Rebuild, calls: int) -> Check:
    """Compare the operands of the layers that compute lengths with the normalized model's."""
    tensors = probes.inner_tensors(loaded.network)
    layers = (tensors[x].producer() for x, _, _ in defining_axes(loaded.network) if x in tensors)
    names = [str(value.name) for layer in layers if layer for value in layer.inputs if value]
    probed = replace(loaded, network=probes.with_probes(loaded.network, names))
    reference = Reference(
        "the normalized model", open_normalized(probed.network, loaded.engine).run
    )
    bundle = probes.load_rebuilt(rebuild, loaded.network, names)
    samples = Sampler(loaded).samples(min(calls, PATTERN_COUNT))
    name = "runs of a probe before the empty outputs"
    return check_calls(name, bundle, reference, samples, NoiseEstimator(probed))

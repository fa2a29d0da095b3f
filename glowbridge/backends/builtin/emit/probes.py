"""A build for timing: the same calls on the same buffers, with a probe around each."""

from collections.abc import Sequence

from glowbridge.backends.builtin.ir.calls import Call

_PROBE = Call("glowbridge_probe", (), layers=("probe",))  # declared in probe.hpp


def with_probes(calls: Sequence[Call]) -> list[Call]:
    """A branch or a loop counts as one call."""
    return [_PROBE, *(each for call in calls for each in (call, _PROBE))]

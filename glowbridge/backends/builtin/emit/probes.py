"""Adds timing probes between kernel calls, for `glowbridge bench --layers`.

The probes are added after memory planning, so the timed build has the same calls and buffers.
"""

from collections.abc import Sequence

from glowbridge.backends.builtin.ir.calls import Call

_PROBE = Call("glowbridge_probe", (), layers=("probe",))  # declared in probe.hpp


def with_probes(calls: Sequence[Call]) -> list[Call]:
    """Returns the calls with a probe before and after each. A branch or loop counts as one call."""
    return [_PROBE, *(each for call in calls for each in (call, _PROBE))]

"""Checks that a bundle refuses a length out of bounds, and writes nothing when it does."""

from glowbridge import runtime
from glowbridge.bundle.compiled import Status
from glowbridge.runtime.regions import RegionRunner


def with_regions(bundle: runtime.Bundle) -> runtime.Bundle:
    """Return the bundle, loaded again if it runs in a pybind11 module, which hides its memory."""
    return bundle if isinstance(bundle._runner, RegionRunner) else runtime.load(bundle.path)


def refusal_difference(bundle: runtime.Bundle) -> str | None:
    """Describe the first length just outside its bounds that is mishandled, if there is one."""
    runner = with_regions(bundle)._runner
    assert isinstance(runner, RegionRunner)
    for length in bundle.manifest.lengths:
        for value in (length.high + 1, length.low - 1) if length.is_input else ():
            for function in ("run", "step"):
                status, has_written = runner.call_at_length(length, value, carry=function == "step")
                call = f"at {length.name}={value}, which is out of bounds, {function}"
                if status != Status.BAD_LENGTH:
                    return f"{call} returns {status} and not GLOWBRIDGE_BAD_LENGTH"
                if has_written:
                    return f"{call} writes to the bundle's memory before it fails"
    return None

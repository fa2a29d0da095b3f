"""Bundles for a CPU that can't be run on this machine."""

from typing import NoReturn

from glowbridge.bundle.manifest import Manifest
from glowbridge.core import _native
from glowbridge.core.errors import BundleError
from glowbridge.runtime import emulators
from glowbridge.targets import FLOAT_ABIS, Target, runs_here


def target_of(manifest: Manifest) -> Target | None:
    """None for a target that this version doesn't know."""
    return FLOAT_ABIS.get(manifest.target, {}).get(manifest.float_abi)


def why_unsupported(target: Target | None) -> str | None:
    """Why this machine can neither run nor emulate the target, and what to do; None if it can."""
    if target is None:
        return "this version of glowbridge doesn't know that target; upgrade it"
    if runs_here(target):
        return None
    if target.emulation:
        return emulators.missing_dependency(target)
    if target.object_format != "ELF":
        return f"no emulator here loads {target.object_format} objects"
    lacking = [name for name in target.features if name not in _native.cpu_features()]
    cause = f"lacks {', '.join(lacking)}" if lacking else f"is not {target.machine}"
    return f"this CPU {cause}; use another machine, or --target host"


class UnsupportedRunner:
    """The Runner that refuses."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def _refuse(self, *_arguments: object, **_keywords: object) -> NoReturn:
        raise BundleError(self._reason)

    call = reset = time_calls = _refuse

"""What a bundle keeps of its model, so that it can be verified and timed with nothing else."""

from dataclasses import dataclass, replace
from typing import Any, Self

from glowbridge.bundle.manifest import Manifest
from glowbridge.core.errors import BundleError, UsageError
from glowbridge.options import ALL_LAYERS, ModelOptions, QuantizeOptions, parse_model_options
from glowbridge.options.table import serialize_fields


@dataclass(frozen=True)
class Provenance:
    """The manifest's `source`."""

    kind: str
    options: ModelOptions  # for reading it; `quantize` lacks the calibration data

    def record(self) -> dict[str, Any]:
        record: dict[str, Any] = {"kind": self.kind, "flags": serialize_fields(self.options)}
        if self.options.time_axes is not None:
            record["time_axes"] = dict(self.options.time_axes)
        if how := self.options.quantize:
            kept = sorted(how.keep_float)
            record["quantize"] = {"mode": how.mode, "keep_float": kept, "int8_io": how.int8_io}
        return record

    @classmethod
    def of(cls, manifest: Manifest) -> Self:
        try:
            options = parse_model_options(**_migrated(manifest))
            options = replace(options, time_axes=manifest.source.get("time_axes"))
            if how := manifest.source.get("quantize"):
                kept = tuple(map(str, how["keep_float"]))
                quantize = QuantizeOptions(how["mode"], None, kept, how["int8_io"])
                options = replace(options, quantize=quantize)
            return cls(manifest.source["kind"], options)
        except (KeyError, TypeError, UsageError) as error:
            raise BundleError(
                f"{manifest.name}.json does not say how the model was read; compile it again"
            ) from error

    def options_for_other_file(self, manifest: Manifest, code: ModelOptions) -> ModelOptions:
        """To read another file as the model was read. PyTorch needs types, and the user's code."""
        types = {tensor.name: tensor.dtype for tensor in manifest.inputs}
        shapes = self.options.shapes.items()
        return replace(
            self.options,
            shapes={name: replace(s, dtype=s.dtype or types.get(name)) for name, s in shapes},
            module=code.module,
            module_arguments=code.module_arguments,
            trust_pickle=code.trust_pickle,
        )


def _migrated(manifest: Manifest) -> dict[str, Any]:
    """The recorded flags. Version 0.1.0 had no `--carry-state`, and lifted all that it could."""
    flags = dict(manifest.source["flags"])
    if "carry_state" not in flags:
        has_lifted = any(state.lifted for state in manifest.states)
        flags.update(no_state=not has_lifted, carry_state=ALL_LAYERS if has_lifted else None)
    return flags

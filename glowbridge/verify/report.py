"""What verification found."""

from dataclasses import dataclass
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, InstanceOf

from glowbridge.core.arrays import Array, Arrays
from glowbridge.core.wording import counted, listing
from glowbridge.verify.comparison.tolerance import before_softmax

Stage = Literal["export", "model", "normalize", "integers", "back end", "loader"]

_COMPARED: dict[Stage, str] = {
    "export": "the ONNX export differs from the model in its own framework",
    "model": "this is not the model that the bundle was compiled from",
    "normalize": "the normalized model differs from the ONNX model",
    "integers": "the layer's integer form differs from the normalized model",
    "back end": "the compiled code differs from the normalized model",
    "loader": "the generated loader mishandles the state",
}


@dataclass(frozen=True)
class FailedCall:
    """A call that failed."""

    arrays: Arrays  # every input, with the state that the reference had
    output: str
    logits: bool  # whether the error showed only before the output's softmax
    fault: "Fault | None" = None  # where the check itself could tell

    def seen(self, outputs: Arrays) -> Array:
        """The output that failed, as the check saw it."""
        return before_softmax(outputs[self.output]) if self.logits else outputs[self.output]


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class OutputResult(_Record):
    """How one output fared in one check."""

    name: str
    before_softmax: bool
    compared: int  # calls on which the comparison proved something
    loosened: int  # those of them that needed the reference's noise
    error: float  # the largest among them, as a share of the largest value that is no mask
    is_proved: bool = Field(default=True, exclude=True)  # by a call that was not all zeros


class Check(_Record):
    """One way of calling the bundle, and what it was compared with."""

    name: str
    reference: str
    calls: int
    outputs: tuple[OutputResult, ...]
    refusal: str | None = None  # why the reference first skipped an input
    failure: str | None = None
    failed_call: InstanceOf[FailedCall] | None = Field(default=None, exclude=True, repr=False)


class Fault(_Record):
    """Where the error of a failed call comes from."""

    stage: Stage
    layer: str | None = None  # the first that is known to differ
    operator: str | None = None
    tensor: str | None = None
    error: float | None = None  # as a share of the element's scale; None if not finite
    steps: int | None = None  # the same, for a quantized tensor
    unchecked: tuple[str, ...] = ()  # the layers just before it that could not be compared
    note: str | None = None

    @property
    def summary(self) -> str:
        lines = [f"stage: {self.stage} ({_COMPARED[self.stage]})"]
        if self.layer is not None:
            size = "in a NaN, an infinity or its shape"
            if self.steps is not None:
                size = f"by {counted(self.steps, 'step')}"
            elif self.error is not None:
                size = f"by {self.error:.1e} of its scale"
            lines.append(
                f"first layer {'known to differ' if self.unchecked else 'that differs'}: "
                f"{self.layer!r} ({self.operator}), whose result {self.tensor!r} is off {size}"
            )
        if self.unchecked:
            names = listing([*map(repr, reversed(self.unchecked))])
            lines.append(f"the error may start in a layer before it that was not compared: {names}")
        return "\n".join(f"  {line}" for line in (*lines, self.note) if line)


class Emulated(_Record):
    """What an emulator measured of the entry point; None where it didn't."""

    emulator: str
    stack_used: int | None  # the high-water mark over all runs, in bytes
    instructions: int | None  # of one run, on the last input


class Quantized(_Record):
    """How a quantized model's layers and outputs compare with the reference's."""

    bit_exact: bool  # whether every output was held to equal the integer arithmetic's
    layers: int  # those that round to integers; each was compared on the same input
    exact_layers: int  # those of them that follow no float layer, and so have one right result
    layer_steps: int  # the largest difference in any of them
    # With the reference left to its own roundings. These are reported, and decide nothing.
    end_to_end_steps: int | None  # over the quantized outputs
    end_to_end_error: float | None  # over the others, as a share of the largest value

    @property
    def summary(self) -> str:
        ends = []  # Both are there if only some outputs are quantized.
        if self.end_to_end_steps is not None:
            ends.append(counted(self.end_to_end_steps, "step"))
        if self.end_to_end_error is not None:
            ends.append(f"a relative error of {self.end_to_end_error:.1e}")
        return (
            f"{counted(self.layers, 'quantized layer')} within {counted(self.layer_steps, 'step')} "
            f"of the reference on the same input; "
            f"end to end, rounding adds up to {' and '.join(ends)}"
        )


class Verification(_Record):
    status: Literal["passed", "failed", "unverified"]
    reason: str | None = None  # why it didn't pass
    fault: Fault | None = None
    runner: str | None = None
    emulated: Emulated | None = None
    quantized: Quantized | None = None
    checks: tuple[Check, ...] = ()
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    reference_at_fault: bool = False  # whether a second judge sided with the bundle

    @classmethod
    def not_run(cls, reason: str) -> Self:
        return cls(status="unverified", reason=reason)

    @classmethod
    def failed(cls, reason: str) -> Self:
        return cls(status="failed", reason=reason)

    def with_note(self, note: str) -> Self:
        return self.model_copy(update={"notes": (*self.notes, note)})

    @property
    def summary(self) -> str:
        if self.status == "failed":
            where = f"\n{self.fault.summary}" if self.fault else ""
            return f"verification failed: {self.reason}{where}"
        if self.status == "unverified":
            return f"unverified: {self.reason}"
        calls = sum(check.calls for check in self.checks)
        outputs = [output for check in self.checks for output in check.outputs]
        error = max(output.error for output in outputs)
        noisy = any(output.loosened for output in outputs)
        found = f"largest relative error {error:.1e}"
        if noisy:
            found += ", which the reference's own noise explains"
        if quantized := self.quantized:
            exact = "bit for bit equal to the integer arithmetic"
            found = f"{exact if quantized.bit_exact else found}; {quantized.summary}"
        if self.reference_at_fault:
            found += (
                "; the reference, ONNX Runtime, was at fault, and onnx.reference took its place"
            )
        return f"verification passed: {calls} calls through {self.runner}, {found}"

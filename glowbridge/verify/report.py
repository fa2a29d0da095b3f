"""What verification found."""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class OutputResult(_Record):
    """How one output fared in one check."""

    name: str
    before_softmax: bool
    compared: int  # calls on which the comparison proved something
    loosened: int  # those of them that needed the reference's noise
    error: float  # the largest among them, as a share of the reference's largest value


class Check(_Record):
    """One way of calling the bundle, and what it was compared with."""

    name: str
    reference: str
    calls: int
    outputs: tuple[OutputResult, ...]
    refusal: str | None = None  # why the reference first skipped an input
    failure: str | None = None


class Verification(_Record):
    status: Literal["passed", "failed", "unverified"]
    reason: str | None = None  # why it didn't pass
    runner: str | None = None
    checks: tuple[Check, ...] = ()
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @classmethod
    def not_run(cls, reason: str) -> Self:
        return cls(status="unverified", reason=reason)

    def noting(self, note: str) -> Self:
        return self.model_copy(update={"notes": (*self.notes, note)})

    @property
    def summary(self) -> str:
        if self.status == "failed":
            return f"verification failed: {self.reason}"
        if self.status == "unverified":
            return f"unverified: {self.reason}"
        calls = sum(check.calls for check in self.checks)
        outputs = [output for check in self.checks for output in check.outputs]
        error = max(output.error for output in outputs)
        noisy = any(output.loosened for output in outputs)
        return (
            f"verification passed: {calls} calls through {self.runner}, "
            f"largest relative error {error:.1e}"
            + (", which the reference's own noise explains" if noisy else "")
        )

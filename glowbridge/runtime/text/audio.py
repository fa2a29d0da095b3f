"""Checks the audio that a caller gives to `transcribe`."""

import numpy as np
from numpy.typing import ArrayLike

from glowbridge.core.errors import InputError
from glowbridge.core.strings import format_shape


def as_samples(given: ArrayLike, most: int, rate: int) -> bytes:
    """Return the bytes of the samples as float32. The model takes `most`, at `rate` a second."""
    try:
        samples = np.asarray(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"the samples are not an array of numbers: {error}") from error
    if samples.dtype.kind != "f":
        remedy = "Divide 16-bit samples by 32768" if samples.ndim else "Read the audio into one"
        raise InputError(
            f"transcribe takes an array of floats from -1 to 1 at {rate} Hz, and not "
            f"{samples.dtype.name if samples.ndim else type(given).__name__}. {remedy}"
        )
    if samples.ndim == 0 or samples.size not in samples.shape:
        raise InputError(
            f"transcribe takes one channel, and the samples are {format_shape(samples.shape)}; "
            "average their channels"
        )
    if samples.size > most:
        raise InputError(
            f"the audio lasts {samples.size / rate:.6g} s at {rate} Hz, and the model takes "
            f"{most / rate:g} s; split it at pauses, or resample it to {rate} Hz if it is not"
        )
    return samples.astype(np.float32).tobytes()

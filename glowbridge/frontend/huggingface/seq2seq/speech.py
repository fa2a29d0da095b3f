"""What a speech recognizer needs beside its model: its log-mel features, and its first tokens."""

import copy
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from transformers import AutoFeatureExtractor, WhisperFeatureExtractor

from glowbridge.core.arrays import Array
from glowbridge.core.errors import ModelError, UsageError
from glowbridge.frontend.errors import wrap_errors
from glowbridge.frontend.huggingface.folder import Folder
from glowbridge.frontend.pytorch.export import quiet

_FLOOR = 1e-10  # the least power in a band
_DECADES = 8  # Bands are raised to within this many powers of ten of the loudest one.
_DETECTED = -1  # It stands for the token of the language that the model hears.
# These settings of a generation config make transformers decode with timestamps, or retry.
_UNSUPPORTED = (
    "return_timestamps",
    "no_speech_threshold",
    "logprob_threshold",
    "compression_ratio_threshold",
)


class LogMel(torch.nn.Module):
    """Computes what the folder's feature extractor does, on samples that are already padded."""

    basis: torch.Tensor
    filters: torch.Tensor

    def __init__(self, folder: Folder) -> None:
        super().__init__()
        self.extractor = _read_extractor(folder)
        size = self.extractor.n_fft
        angles = 2 * np.pi * np.outer(np.arange(size // 2 + 1), np.arange(size)) / size
        # The short-time Fourier transform is a convolution with these windowed waves.
        waves = np.concatenate([np.cos(angles), np.sin(angles)]) * np.hanning(size + 1)[:-1]
        self.register_buffer("basis", torch.tensor(waves[:, None], dtype=torch.float32))
        self.register_buffer("filters", torch.tensor(self.extractor.mel_filters).float())

    def forward(self, samples: torch.Tensor) -> torch.Tensor:
        half, hop = self.extractor.n_fft // 2, self.extractor.hop_length
        padded = torch.nn.functional.pad(samples.unsqueeze(1), (half, half), "reflect")
        # Whisper leaves out the last frame.
        spectrum = torch.nn.functional.conv1d(padded[..., :-hop], self.basis, stride=hop)
        squares = spectrum.transpose(1, 2).square()
        power = squares[..., : half + 1] + squares[..., half + 1 :]
        bands = (power @ self.filters).clamp(min=_FLOOR).log10()
        return (torch.maximum(bands, bands.amax((1, 2)) - _DECADES).transpose(1, 2) + 4) / 4

    def original(self, samples: Array) -> torch.Tensor:
        """The features from transformers itself, which verification compares with."""
        rate = self.extractor.sampling_rate
        return torch.tensor(np.array(self.extractor(samples[0], sampling_rate=rate).input_features))


def _read_extractor(folder: Folder) -> Any:
    with wrap_errors(f"can't read the feature extractor in {folder.path}"), quiet():
        extractor = AutoFeatureExtractor.from_pretrained(
            folder.path, local_files_only=True, trust_remote_code=False
        )
    if type(extractor) is not WhisperFeatureExtractor:
        raise ModelError(
            f"{folder.path} prepares audio with {type(extractor).__name__}, and only "
            "WhisperFeatureExtractor is built in. Load the model in Python, and pass it to "
            "glowbridge.compile with example inputs"
        )
    for setting in ("dither", "padding_value"):
        if value := getattr(extractor, setting):
            raise ModelError(
                f"the feature extractor in {folder.path} sets {setting} to {value}, which is not "
                "supported. Set it to 0 in preprocessor_config.json"
            )
    return extractor


def first_tokens(model: Any, language: str | None) -> tuple[tuple[int, ...], ...]:
    """The choices for each token before the transcript, from the code that `generate` uses."""
    config = copy.deepcopy(model.generation_config)
    for setting in _UNSUPPORTED:
        if (value := getattr(config, setting, None)) is not None and value is not False:
            raise ModelError(
                f"the model's generation config sets {setting} to {value!r}, which would change "
                "the text and is not supported. Remove it from generation_config.json"
            )
    languages = tuple(sorted(getattr(config, "lang_to_id", {}).values()))
    if language and not languages:
        raise UsageError("this model has no tokens for languages, so leave out --language")
    config.language, config.return_timestamps = language or getattr(config, "language", None), False
    detector = SimpleNamespace(device="cpu", detect_language=lambda **_: np.array([_DETECTED]))
    with wrap_errors("can't tell which tokens start a transcript"), quiet():
        ids = type(model)._retrieve_init_tokens(detector, None, 1, config, model.config, 0, {})
    return tuple(languages if token == _DETECTED else (token,) for token in ids[0].tolist())


def without_timestamps(tokenizer: Any) -> Any:
    """Marks the timestamps as special tokens, since transformers leaves them out of a text too."""
    if pattern := getattr(tokenizer, "timestamp_pat", None):
        stamps = [token for token in tokenizer.get_added_vocab() if pattern.fullmatch(token)]
        tokenizer.backend_tokenizer.add_special_tokens(stamps)
    return tokenizer

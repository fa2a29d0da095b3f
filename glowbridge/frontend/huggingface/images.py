"""Exports an image model of transformers or timm, with an input of 8-bit pixels.

The folder's image processor is run on images of one colour, which shows how it rescales and
normalizes them. That becomes the first layer. Resizing is left to the caller.
"""

from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from transformers import AutoImageProcessor

from glowbridge.core.arrays import Array
from glowbridge.core.errors import ModelError, ToolError, UsageError
from glowbridge.core.strings import format_shape
from glowbridge.frontend.errors import wrap_errors
from glowbridge.frontend.huggingface.encoders import Tensors, results_of
from glowbridge.frontend.huggingface.folder import Folder, labels_of
from glowbridge.frontend.pytorch.export import quiet
from glowbridge.frontend.pytorch.tracing import from_traced
from glowbridge.graph.source import Source
from glowbridge.options import ModelOptions

_PIXELS = "pixels"
_COLOURS = ((0, 0, 0), (255, 255, 255), (201, 17, 96))
_RESIZE_SETTINGS = ("size", "crop_size", "crop_pct", "crop_mode", "interpolation")
_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # by Pillow's numbers


def from_image_model(model: Any, options: ModelOptions, folder: Folder) -> Source:
    if options.layout:
        raise UsageError("this model's pixels are channels-last already; leave out --layout")
    if find_spec("PIL") is None:
        raise ToolError("an image model needs Pillow. Run: pip install 'glowbridge[transformers]'")
    remedy = "It says how the pixels are normalized, so save it beside the model"
    with wrap_errors(f"can't use the image processor in {folder.path}", remedy), quiet():
        processor = AutoImageProcessor.from_pretrained(
            folder.path, local_files_only=True, trust_remote_code=False
        )
        module = _FromPixels(model, processor)
        shape = _input_shape(processor, options, module.channels)
    source = from_traced(module, {_PIXELS: torch.zeros(shape, dtype=torch.uint8)})
    colours = "RGB" if module.channels == 3 else "grey"
    notices = (
        f"the input {_PIXELS!r} takes {format_shape(shape)} 8-bit {colours} values, as batch, "
        "height, width and channel. Rescaling and normalizing are built in.",
        f"resize an image yourself, as {type(processor).__name__} does: {_resizing(processor)}.",
    )
    labels = labels_of(model.config)
    is_named = labels != tuple(f"LABEL_{index}" for index in range(len(labels)))
    has_logits = any(output.name == "logits" for output in source.proto.graph.output)
    labels = labels if is_named and has_logits else ()
    return replace(source, notices=(*source.notices, *notices), labels=labels)


class _FromPixels(torch.nn.Module):
    """Scales and shifts each channel as the processor does, and calls the model."""

    def __init__(self, model: Any, processor: Any) -> None:
        super().__init__()
        self.model, self.original_name = model, type(model).__name__
        self.channels = 1 if getattr(model.config, "num_channels", 3) == 1 else 3
        colours = np.array(_COLOURS)[:, : self.channels]
        images = [_processed(processor, colour, 64, 64) for colour in colours]
        black, white, mixed = (x[:, x.shape[1] // 2, x.shape[2] // 2] for x in images)
        scale = (white - black) / 255
        in_order, reverse = (
            np.allclose(colour * scale + black, mixed, atol=1e-4)
            for colour in (colours[2], colours[2, ::-1])
        )
        if not (in_order or reverse):
            raise ModelError(
                f"{type(processor).__name__} does more than scale each colour, which can't be "
                "built in. Load the model in Python, and pass it to glowbridge.compile with "
                "example inputs"
            )
        self._is_reversed = not in_order  # Some models were trained on blue, green and red.
        self.scale, self.shift = (torch.nn.Buffer(torch.tensor(x).float()) for x in (scale, black))

    def forward(self, pixels: torch.Tensor) -> Tensors:
        values = pixels.float().flip(-1) if self._is_reversed else pixels.float()
        values = (values * self.scale + self.shift).permute(0, 3, 1, 2)
        return results_of(self.model(pixel_values=values, return_dict=True))


def _processed(processor: Any, colour: Array, height: int, width: int) -> Array:
    """What the processor makes of an image of one colour, with its channels first."""
    from PIL import Image

    image = Image.new("RGB" if len(colour) == 3 else "L", (width, height), tuple(map(int, colour)))
    return np.asarray(processor(images=image, return_tensors="pt")["pixel_values"][0], np.float64)


def _input_shape(processor: Any, options: ModelOptions, channels: int) -> tuple[int, ...]:
    """The shape from `--shape`, or else the one size that the processor gives every image."""
    flag = f"--shape {_PIXELS}=1xHEIGHTxWIDTHx{channels}"
    for shape in options.shapes.values():
        if len(shape.dims) != 4 or shape.dims[-1] != channels:
            raise UsageError(f"the model takes channels-last pixels, as in {flag}, not {shape}")
        return shape.dims
    black = np.zeros(channels)
    wide, tall = (_processed(processor, black, *size).shape[1:] for size in ((60, 90), (80, 50)))
    if wide != tall:
        raise UsageError(
            f"the size that {type(processor).__name__} gives depends on the image "
            f"({_resizing(processor)}), so choose one with {flag}"
        )
    return (1, *wide, channels)


def _resizing(processor: Any) -> str:
    """The processor's settings for resizing and cropping, under its own names."""
    settings = processor.to_dict()
    settings = settings.get("data_config", settings)  # timm's are nested.
    settings.setdefault("size", format_shape(settings.get("input_size", ())[1:]))
    if settings.get("resample") is not None:
        settings["interpolation"] = _FILTERS[int(settings["resample"])]
    for switch, setting in (("do_resize", "size"), ("do_center_crop", "crop_size")):
        if switch in settings and not settings[switch]:
            settings.pop(setting, None)
    found = (f"{key} {settings[key]}" for key in _RESIZE_SETTINGS if settings.get(key))
    return ", ".join(found).replace("'", "")

"""Image models' folders: 8-bit pixels in, and what transformers or timm computes out."""

import json
import subprocess

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from support.folders import randomized

import glowbridge

LABELS = ["tabby, cat", 'say "hi"\\ */ ??/', "naïve"]
SIZE = 16
SQUARE = {"height": SIZE, "width": SIZE}
PIXELS = np.random.default_rng(0).integers(0, 256, (SIZE, SIZE, 3), np.uint8)
VIT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}


def check(folder, model, processor, output="logits", **flags):
    model = randomized(model)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    bundle = glowbridge.compile(folder, **flags)
    whole = {"do_resize": False} | dict.fromkeys({"do_center_crop"} & vars(processor).keys(), False)
    inputs = processor(Image.fromarray(PIXELS), return_tensors="pt", **whole)
    expected = model(pixel_values=inputs["pixel_values"])[output].detach()
    np.testing.assert_allclose(bundle.run(pixels=PIXELS[None])[output], expected, atol=1e-4)
    return bundle


def test_a_classifier_has_its_normalization_and_labels_built_in(tmp_path):
    config = transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[8], depths=[1], id2label=dict(enumerate(LABELS))
    )
    processor = transformers.ConvNextImageProcessorPil(
        size={"shortest_edge": SIZE}, image_mean=[0.2, 0.4, 0.7], image_std=[0.1, 0.3, 0.6]
    )
    bundle = check(tmp_path, transformers.ResNetForImageClassification(config), processor)
    assert bundle.labels == tuple(LABELS)
    report = "\n".join(bundle.manifest.notices)
    assert "1x16x16x3 8-bit RGB" in report
    assert "shortest_edge: 16}, crop_pct 0.875" in report

    name = bundle.manifest.name
    (tmp_path / "labels.c").write_text(
        f'#include <stdio.h>\n#include "{name}.h"\nint main(void) {{\n'
        f"  for (size_t i = 0; i <= {name.upper()}_LABEL_COUNT; ++i) puts({name}_label(i));\n}}\n"
    )
    flags = ["-std=c99", "-Wall", "-Wextra", "-Werror", f"-I{bundle.path}"]
    subprocess.run(["cc", *flags, "labels.c", "-o", "labels"], cwd=tmp_path, check=True)
    assert subprocess.check_output([tmp_path / "labels"], text=True).splitlines() == [*LABELS, ""]

    with pytest.raises(glowbridge.UsageError, match="channels-last pixels"):
        glowbridge.compile(tmp_path, shape="1x3x16x16")
    (tmp_path / "preprocessor_config.json").unlink()
    with pytest.raises(glowbridge.ModelError, match="how the pixels are normalized"):
        glowbridge.compile(tmp_path)


@pytest.mark.slow
def test_a_base_model_and_a_batch(tmp_path):
    model = transformers.ViTModel(transformers.ViTConfig(image_size=SIZE, patch_size=8, **VIT))
    processor = transformers.ViTImageProcessorPil(size=SQUARE)
    assert check(tmp_path, model, processor, "last_hidden_state").labels == ()
    batch = glowbridge.compile(tmp_path, shape="2x16x16x3")
    assert batch.manifest.inputs[0].shape == (2, SIZE, SIZE, 3)


@pytest.mark.slow
def test_a_model_of_blue_green_and_red(tmp_path):
    config = transformers.MobileNetV2Config(depth_multiplier=0.1, image_size=SIZE)
    model = transformers.MobileNetV2ForImageClassification(config)
    check(tmp_path, model, transformers.MobileViTImageProcessorPil(crop_size=SQUARE))


@pytest.mark.slow
def test_a_detector_needs_a_size(tmp_path):
    config = transformers.YolosConfig(image_size=[SIZE, SIZE], patch_size=8, **VIT)
    model, processor = transformers.YolosForObjectDetection, transformers.YolosImageProcessorPil
    with pytest.raises(glowbridge.UsageError, match="depends on the image"):
        check(tmp_path, model(config), processor())
    check(tmp_path, model(config), processor(), "pred_boxes", shape="1x16x16x3")


@pytest.mark.slow
def test_a_folder_of_timm(tmp_path):
    timm = pytest.importorskip("timm")
    model = randomized(timm.create_model("test_resnet", num_classes=3))
    model.pretrained_cfg |= {"input_size": (3, SIZE, SIZE), "mean": (0.1, 0.5, 0.8)}
    timm.models.save_for_hf(model, tmp_path, {"label_names": LABELS}, safe_serialization=True)
    bundle = glowbridge.compile(tmp_path)
    mean, deviation = (torch.tensor(model.pretrained_cfg[key]) for key in ("mean", "std"))
    values = (torch.tensor(PIXELS[None]) / 255 - mean) / deviation
    expected = model(values.permute(0, 3, 1, 2)).detach()
    np.testing.assert_allclose(bundle.run(pixels=PIXELS[None])["logits"], expected, rtol=1e-3)
    assert bundle.labels == tuple(LABELS)

    settings = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(settings | {"architecture": "local-dir:."}))
    with pytest.raises(glowbridge.ModelError, match="timm lacks"):
        glowbridge.compile(tmp_path)

"""Tests how `glowbridge model-compiler` reads Glow's flags."""

import pytest

from glowbridge.cli.glow_compatible.arguments import parse_arguments
from glowbridge.cli.glow_compatible.request import make_request
from glowbridge.core.errors import UsageError


def request(words):
    return make_request(parse_arguments(words.split()))


@pytest.mark.parametrize("flag", ["-model=", "--model=", "-model ", "-m=", "-m ", "--m "])
def test_every_spelling(flag):
    job = request(f"{flag}nets/2-layer.v1.onnx --emit-bundle out")
    assert (str(job.model), str(job.output)) == ("nets/2-layer.v1.onnx", "out")
    assert job.build.name == "A2_layer_v1"
    assert job.options.carry_state == ()


def test_inputs_and_switches():
    job = request(
        "-m=a.onnx -emit-bundle=o -model-input=a/b:0,float,[1,3] -model-input t,int64,[4] "
        "-model-input=other -onnx-export-rnn-states=false"
    )
    shapes = {name: (shape.dims, shape.dtype) for name, shape in job.options.shapes.items()}
    assert shapes == {"a/b:0": ((1, 3), "float32"), "t": ((4,), "int64")}
    assert job.options.carry_state == ()


@pytest.mark.parametrize(
    ("words", "target", "float_abi"),
    [
        ("-target=arm -mcpu=cortex-m4 -float-abi=hard", "cortex-m4", "hard"),
        ("-target=arm -mcpu=cortex-m4 -float-abi=soft", "cortex-m4", "softfp"),
        ("-target=thumbv7em-none-eabihf -mcpu=cortex-m7", "cortex-m7", "hard"),
        ("-target=arm -mcpu=cortex-m33 -mattr +soft-float,-fpregs", "cortex-m33", "soft"),
        ("-target=arm -mcpu=cortex-m3", "cortex-m0plus", "soft"),
        ("-target=aarch64-linux-gnu", "aarch64", "hard"),
        ("-target=arm64-apple-macos", "macos-arm64", "hard"),
        ("-target=riscv32 -mattr=+m,+c", "rv32imc", "soft"),
        ("-target=riscv32 -mattr=+m,+a -target-feature=+f,+c -mabi=ilp32f", "rv32imafc", "hard"),
        ("-target=x86_64 -mcpu=haswell", "x86-64-v3", "hard"),
    ],
)
def test_targets(words, target, float_abi):
    row = request(f"-m=a.onnx -emit-bundle=o {words}").build.target
    assert (row.name, row.float_abi) == (target, float_abi)


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("-load-profile p.yaml -enable-channelwise", "-load-profile, -enable-channelwise"),
        ("-quantization-schema=symmetric", "-quantization-schema"),
        ("-march=arm", "-march"),
        ("-backend=OpenCL", "-backend=OpenCL"),
        ("-bundle-api=both", "-bundle-api"),
        ("-model-input=x,int8q,0.5,0,[1,2]", "-model-input"),
        ("-onnx-define-symbol=batch", "-onnx-define-symbol"),
        ("-model=b.onnx", "-model"),
        ("-network-name=main", "-network-name=main_model"),
        ("-network-name", "-network-name"),
        ("-target=arm -mcpu=cortex-m0plus -float-abi=hard", "-float-abi=hard"),
        ("-target=arm -mcpu=cortex-a53", "-mcpu=cortex-a53"),
        ("-target=x86_64 -mcpu=haswell -mattr=-avx2", "-mattr=-avx2"),
        ("-target=mips", "-target=mips"),
        ("stray", "stray"),
    ],
)
def test_what_cannot_be_honoured_is_named(words, named):
    with pytest.raises(UsageError, match=named):
        request(f"-m=a.onnx -emit-bundle=o {words}")

"""Tests a bundle's memory figures and the limits `--max-ram` and `--max-flash`."""

import json

import onnx
import pytest
from support import small_models
from support.embedded import compiled
from typer.testing import CliRunner

from glowbridge.cli.commands import app
from glowbridge.core.errors import ModelError, UsageError
from glowbridge.options import parse_build_options
from glowbridge.targets import TARGETS, resolve_target
from glowbridge.targets.stack import HELPER_ALLOWANCE, stack_bound
from glowbridge.targets.toolchain import compile_object


@pytest.mark.parametrize(
    ("text", "size"),
    [(100, 100), ("64KiB", 65536), ("64k", 65536), ("64 kB", 64000), ("1.5MiB", 3 << 19)],
)
def test_sizes(text, size):
    assert parse_build_options(max_ram=text).max_ram == size


@pytest.mark.parametrize("text", ["", "-1", "KiB", "64 parsecs", "1e9", True])
def test_unreadable_sizes(text):
    with pytest.raises(UsageError, match="--max-flash"):
        parse_build_options(max_flash=text)


def test_a_limit_is_exact_and_nothing_is_written_past_it(tmp_path):
    def build(folder, **limits):
        return compiled(
            small_models.dense(), tmp_path / folder, "cortex-m4", verify=False, **limits
        )

    memory = build("free").manifest.memory
    ram, flash = memory.mutable + memory.activations, memory.constant + memory.code
    build("exact", max_ram=ram, max_flash=flash)
    with pytest.raises(ModelError, match=r"(?s)1 more than --max-ram.*1 more than --max-flash"):
        build("over", max_ram=ram - 1, max_flash=flash - 1)
    assert not (tmp_path / "over").exists()


def test_a_float_abi_that_the_cpu_lacks_is_refused():
    with pytest.raises(UsageError, match="takes soft, not 'hard'"):
        resolve_target("cortex-m0plus", "hard")


@pytest.mark.parametrize("target", ["cortex-m0plus", "cortex-a53", "rv32imc"])
def test_the_stack_bound_follows_the_deepest_path(tmp_path, target):
    def bound(body):
        source = tmp_path / "code.cpp"
        source.write_text(
            "template <int n> [[gnu::noinline]] int use() {"
            '  char b[n]; __asm__ volatile("" :: "r"(b) : "memory"); return b[0]; }\n'
            "[[gnu::noinline]] static int outer() { char b[1000];"
            '  __asm__ volatile("" :: "r"(b) : "memory"); return use<2000>() + b[0]; }\n'
            'extern "C" int __helper();\n'
            f'extern "C" int entry(int n) {{ {body} }}'
        )
        compile_object(source, tmp_path / "code.o", TARGETS[target], ["-O1", "-w"])
        return stack_bound((tmp_path / "code.o").read_bytes(), "entry", TARGETS[target])

    assert 3000 <= bound("return outer() + use<2500>();") < 3200
    assert HELPER_ALLOWANCE < bound("return __helper() + n;") < HELPER_ALLOWANCE + 64
    assert bound("return n < 2 ? n : entry(n - 1) / entry(n - 2);") is None
    assert bound("volatile char *p = (char *)__builtin_alloca(n); return p[0];") is None


def test_the_commands_state_targets_abi_budgets_and_instructions(tmp_path):
    def report(*arguments):
        result = CliRunner().invoke(app, list(map(str, arguments)))
        assert result.exit_code == 0, result.output
        return result.stdout

    listed = {row["name"]: row for row in json.loads(report("targets", "--json"))["targets"]}
    assert listed["cortex-m4"]["runs_with"] == "unicorn"
    assert all(name in report("targets") for name in ("cortex-m55", "macos-arm64"))

    onnx.save(small_models.dense(), tmp_path / "m.onnx")
    command = ["compile", tmp_path / "m.onnx", "-o", tmp_path / "out", "--target=cortex-m4"]
    text = report(*command)
    for words in ("for size", "hard float ABI", "flash", "RAM", "stack", "instructions per"):
        assert words in text
    manifest = json.loads(report(*command, "--float-abi=softfp", "--no-verify", "--json"))
    assert manifest["float_abi"] == "softfp"
    assert manifest["memory"].keys() >= {"flash", "ram", "stack"}

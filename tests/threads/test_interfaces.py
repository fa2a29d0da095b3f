"""Every way to call a bundle uses the workers that it is lent, and gives the same results."""

import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import support.bundles
from support import stream_models
from support.backend import Net
from support.bundles import WARNINGS, program, shell
from support.graphs import noise, parse, run
from support.programs import FILES, PROJECT, place
from support.text_models import language_model, text_bundle
from typer.testing import CliRunner

import glowbridge
from glowbridge import runtime
from glowbridge.backends.builtin.emit.portable import joined_kernels
from glowbridge.backends.builtin.schedule import tasks
from glowbridge.cli.commands import app
from glowbridge.graph.entry_points import mark_entry_points
from glowbridge.tools.bench import timers

X = noise(64, 96)
MODEL = parse(
    """g (float[64, 96] x) => (float[64, 96] THREADS, float[64, 96] set_workers) {
        THREADS = MatMul(x, w)
        set_workers = MatMul(THREADS, w)
    }""",
    w=noise(96, 96),
)
mark_entry_points(MODEL, {"first": ["THREADS"]})

C_PROGRAM = r"""
#include <string.h>
#include "net.h"
GLOW_MEM_ALIGN(64) static uint8_t alone[NET_MUTABLE_MEM_SIZE], shared[NET_MUTABLE_MEM_SIZE];
GLOW_MEM_ALIGN(64) static uint8_t work[NET_ACTIVATIONS_MEM_SIZE];
static void backward(void *tasks, int count, void (*task)(void *, int), void *data) {
  for (*(int *)tasks += count; count-- > 0;) task(data, count);
}
int main(void) {
  int tasks = 0;
  const glowbridge_workers workers = {backward, &tasks};
  uint8_t *weights = (uint8_t *)net_linked_weights;
  for (int i = 0; i < 64 * 96; ++i) ((float *)alone)[i] = ((float *)shared)[i] = (float)(i % 7);
  if (net(weights, alone, work) || net_step_parallel(weights, alone, work, 0) || tasks) return 1;
  if (net_run_first_parallel(weights, shared, work, &workers) || tasks != NET_THREADS) return 2;
  if (net_run_parallel(weights, shared, work, &workers) || tasks != 3 * NET_THREADS) return 3;
  return memcmp(alone, shared, sizeof alone) != 0;
}
"""


def command(*arguments):
    return CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)


def run_cpp(bundle, folder, body, header="net.hpp", sources=()):
    """Build and run `body`, in which `divided_calls` counts the uses of `kBackward`."""
    main = f'#include "{header}"\n#include "schedules.hpp"\nstatic net_bundle::Storage storage;\n'
    place(bundle.path, folder, main_cpp=f"{main}int main() {{\n{body}\n}}\n")
    shutil.copy(Path(support.bundles.__file__).with_name("schedules.hpp"), folder)
    files = "main.cpp", *FILES, *sources
    shell(program("g++"), *WARNINGS, "-pthread", "-Iout", *files, "-o", "app", cwd=folder)
    shell(folder / "app")


@pytest.fixture(scope="module")
def bundle():
    return glowbridge.compile(MODEL, name="net", threads=2)


def test_python_gives_the_same_bits_on_any_number_of_threads(bundle):
    expected = run(MODEL, {"x": X})["set_workers"]
    alone = glowbridge.load(bundle.path).run(x=X)["set_workers"]
    np.testing.assert_allclose(alone, expected, rtol=1e-4, atol=1e-3)
    shared = glowbridge.load(bundle.path, threads=5)
    assert shared._runner.pool is not None
    np.testing.assert_array_equal(shared.step(x=X)["set_workers"], alone)


@pytest.mark.parametrize("kernel", sorted(tasks.DIVISIBLE_KERNELS))
def test_a_divisible_kernel_asks_for_its_part(kernel):
    bodies = re.findall(rf"(?ms)^GB_KERNEL void {kernel}\(.*?^\}}", joined_kernels().decode())
    assert bodies and all(re.search(r"\b(task_of|own_tiles|own_items)\b", x) for x in bodies)


def test_c(bundle, tmp_path):
    place(bundle.path, tmp_path, main_c=C_PROGRAM)
    shell(program("gcc"), "-Wall", "-Werror", "-Iout", "main.c", *FILES, "-o", "app", cwd=tmp_path)
    shell(tmp_path / "app")


def test_inspect_says_what_is_shared(bundle):
    sharing = json.loads(command("inspect", bundle.path, "--json").stdout)["bundle"]["sharing"]
    assert sharing == {"threads": 2, "calls": 2, "divided_calls": 2, "divided_share": 1.0}
    assert "threads: up to 2; they share 2 of 2" in command("inspect", bundle.path).stdout


@pytest.mark.parametrize("count", [0, -1, 257, True, 2.0, "two"])
def test_a_bad_count_is_refused(bundle, count):
    with pytest.raises(glowbridge.UsageError, match="--threads takes 1 to 256 threads"):
        glowbridge.compile(MODEL, threads=count)
    with pytest.raises(glowbridge.UsageError, match="threads takes 1 to 256 threads"):
        glowbridge.load(bundle.path, threads=count)


def test_what_has_no_threads_is_refused(bundle):
    with pytest.raises(glowbridge.UsageError, match="Glow's code runs on one thread"):
        glowbridge.compile(MODEL, threads=2, backend="glow")
    plain = glowbridge.compile(MODEL, name="net", verify=False)
    assert not any("workers" in name or "pool" in name for name in plain.manifest.checksums)
    with pytest.raises(glowbridge.UsageError, match="compile it with --threads 2"):
        glowbridge.load(plain.path, threads=2)
    assert "compile it with --threads 3" in command("bench", bundle.path, "--threads", 3).stderr


@pytest.mark.slow
def test_bench(bundle, monkeypatch):
    monkeypatch.setattr(timers, "TURNS", 2)
    report = json.loads(command("bench", bundle.path, "--threads", 2, "--json").stdout)
    assert report["threads"] == 2 and report["peers"][0]["speedup"] > 0


@pytest.mark.slow
def test_verification_finds_tasks_that_depend_on_their_order(monkeypatch):
    monkeypatch.setattr(tasks, "_LEAST_CYCLES", 2)
    monkeypatch.setattr(tasks, "_depends_on_order", lambda _: False)
    monkeypatch.setattr(runtime, "usable_threads", lambda _: 1)  # In order, the results are right.
    net = Net()
    net.node("ScatterND", net.input(2, 40), np.zeros((8, 1), np.int64), net.input(8, 40))
    with pytest.raises(glowbridge.VerificationError, match="depends on the order"):
        glowbridge.compile(net.model(), threads=2)


@pytest.mark.slow
def test_the_pybind11_module(bundle):
    module = runtime.load(bundle.path, pybind=True, threads=2)._runner._model
    np.testing.assert_array_equal(module.run(x=X)["THREADS"], bundle.run(x=X)["THREADS"])
    with pytest.raises(ValueError, match="threads takes 1 or more"):
        type(module)(threads=0)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_runs_without_the_threads(bundle):
    shared = glowbridge.load(bundle.path, threads=2)
    expected = shared.run(x=X)["THREADS"]
    if (child := os.fork()) == 0:
        is_equal = np.array_equal(shared.run(x=X)["THREADS"], expected)
        del shared
        os._exit(not is_equal)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.slow
def test_the_pool_serves_several_callers_and_wakes_from_sleep(bundle, tmp_path):
    main = """
    #include "glowbridge_thread_pool.hpp"
    int main() {
      std::atomic<int> wrong{0};
      for (int threads = 1; threads < 5; ++threads) {
        glowbridge::ThreadPool pool(threads, std::chrono::microseconds(threads % 2 * 50));
        const auto call = [&] {
          for (int round = 0; round < 300; ++round) {
            int done[7] = {};
            const auto task = [](void *data, int index) { ++static_cast<int *>(data)[index]; };
            pool.workers()->parallel_for(pool.workers()->context, round % 8, task, done);
            for (int i = 0; i < 7; ++i) wrong += done[i] != (i < round % 8);
            if (round % 50 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(2));
          }
        };
        std::thread other(call);
        call();
        other.join();
      }
      return wrong;
    }"""
    place(bundle.path, tmp_path, main_cpp=main, CMakeLists_txt=PROJECT)
    flags = "-DCMAKE_CXX_STANDARD=11", f"-DCMAKE_CXX_FLAGS=-fsanitize=thread {' '.join(WARNINGS)}"
    shell(program("cmake"), "-B", "build", *flags, cwd=tmp_path)
    shell(program("cmake"), "--build", "build", cwd=tmp_path)
    shell(program("setarch"), "-R", tmp_path / "build" / "app")


@pytest.mark.slow
@pytest.mark.usefixtures("small_tasks")
def test_a_stream(tmp_path):
    how = {"name": "net", "stream": {"x": 2}, "dim": "time=64", "threads": 2}
    stream = glowbridge.compile(stream_models.strided_model(), **how)
    body = """
      net_bundle::Model model(storage);
      model.set_workers(&kBackward);
      if (model.step() != GLOW_SUCCESS || divided_calls == 0) return 1;
      divided_calls = 0;
      if (model.step(62) != GLOW_SUCCESS || divided_calls == 0) return 2;
      divided_calls = 0;
      return model.flush() != GLOW_SUCCESS || divided_calls == 0;"""
    run_cpp(stream, tmp_path, body)


@pytest.mark.slow
@pytest.mark.usefixtures("small_tasks")
def test_text_in_short_steps(tmp_path):
    how = {"shape": "tokens=1x16", "threads": 2, "verify": True}
    text = text_bundle(language_model(26), [*"abcdefghijklmnopqrstuvwxyz"], tmp_path, **how)
    expected = glowbridge.load(text.path).generate("thequickbrownfox", 5)
    assert text.generate("thequickbrownfox", 5) == expected
    assert (
        expected
        in command("generate", text.path, "--prompt=thequickbrownfox", "--threads=2").stdout
    )
    body = f"""
      static uint8_t workspace[1 << 16];
      net_bundle::Text text(storage, workspace, sizeof workspace);
      char output[99];
      const auto how = text.decoding();
      if (text.generate("thequickbrownfox", 16, how, output, 99) || divided_calls) return 1;
      text.set_workers(&kBackward);
      if (text.generate("thequickbrownfox", 16, how, output, 99) || !divided_calls) return 2;
      return __builtin_memcmp(output, "{expected}", 5) != 0;"""
    run_cpp(text, tmp_path, body, "net.text.hpp", ["out/net.text.cpp", "out/net.tokenizer.cpp"])

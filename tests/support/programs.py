"""Helpers for building C++ programs against a bundle in the folder `out`, as the manual does."""

import shutil
import subprocess

from support.bundles import program

FILES = ["out/net.cpp", "out/net.weights.cpp", "out/net.o"]

# For `token_model`: prints the results of the tokens 3 and 7.
STREAM = r"""
#include <stdio.h>
#include "net.hpp"
static net_bundle::Storage storage;
int main() {
  net_bundle::Model model(storage);
  model.reset();
  for (int token = 3; token <= 7; token += 4) {
    model.token()[0] = token;
    if (model.step() != GLOW_SUCCESS) return 1;
    for (size_t i = 0; i < 4; ++i) printf("%.9g ", static_cast<double>(model.y()[i]));
  }
}
"""

PROJECT = """
cmake_minimum_required(VERSION 3.18)
project(app LANGUAGES CXX)
add_subdirectory(out)
add_executable(app main.cpp)
target_link_libraries(app PRIVATE net)
"""


def place(bundle, root, **sources):
    """Copy a bundle to `root/out`, and write `main_cpp="..."` as `root/main.cpp`."""
    shutil.copytree(bundle, root / "out", symlinks=True)
    for name, text in sources.items():
        (root / name.replace("_", ".")).write_text(text)
    return root


def failure(name, *arguments, cwd):
    """Run a command that must fail, and return what it printed."""
    command = [program(name), *arguments]
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert done.returncode != 0, f"{command} succeeded"
    return done.stdout + done.stderr

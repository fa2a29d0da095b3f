"""Set-up for all tests. The IR is checked after every pass of every compile in this process."""

import gc

import pytest
from support.ir_checker import check_program

from glowbridge.backends.builtin import passes

# With PyTorch loaded, each full garbage collection visits about a million objects.
gc.set_threshold(50_000, 20, 20)


@pytest.fixture(autouse=True, scope="session")
def _check_the_ir():
    passes.OBSERVERS.append(lambda stage, program, _options: check_program(program, stage))

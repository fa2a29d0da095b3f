"""Checks the built-in back end's IR after every pass of every compile in the tests' process."""

import pytest
from support.ir_checker import check_program

from glowbridge.backends.builtin import passes


@pytest.fixture(autouse=True, scope="session")
def _check_the_ir():
    passes.OBSERVERS.append(lambda stage, program, _options: check_program(program, stage))

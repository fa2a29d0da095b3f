"""The IR checker accepts a sound program, and rejects each kind of broken one."""

from dataclasses import replace

import numpy as np
import pytest
from support.backend import Net
from support.ir_checker import InvalidProgramError, check_program

from glowbridge.backends.builtin import passes
from glowbridge.backends.builtin.ir import primitives as p
from glowbridge.backends.builtin.ir.builder import allocate, constant
from glowbridge.backends.builtin.ir.expressions import RESULT, Literal, Load, load
from glowbridge.backends.builtin.ir.program import Program
from glowbridge.backends.builtin.ir.views import BOOL, FLOAT, INT32, INT64


def tensor(role, shape, dtype=FLOAT):
    view = allocate(shape, dtype)
    view.buffer.role, view.buffer.name = role, role
    return view


X, Y, T = (tensor(role, (4, 4)) for role in ("input", "output", "activation"))
TOP, BOTTOM, MIDDLE = (T.slice(0, rows) for rows in (range(2), range(2, 4), range(1, 3)))
FLAG = tensor("input", (), BOOL)
HUGE = allocate((2, 1 << 23), FLOAT)


def copy(out, source):
    return p.Map(out, expr=load(source))


def zero(out):
    return p.Map(out, expr=Literal(FLOAT, 0))


def blocks(*bodies):
    return tuple(p.Block(body, []) for body in bodies)


def loop(entry, body, latch):
    return p.Loop([T], blocks(entry, body, latch), 3, allocate((), INT64), FLAG)


def check(primitives):
    check_program(Program(primitives, [X.buffer], [Y.buffer], None, ()), "a test")


@pytest.mark.parametrize(
    "primitives",
    [
        [zero(TOP), copy(BOTTOM, TOP), p.MatMul(Y, T, X.flip(0))],
        [p.Branch([Y], blocks([copy(Y, X)], [zero(Y)]), FLAG)],
        [loop([zero(T)], [], [copy(T, X)]), copy(Y, T)],
    ],
)
def test_sound_programs_pass(primitives):
    check(primitives)


@pytest.mark.parametrize(
    ("primitives", "fault"),
    [
        ([copy(Y, T), zero(T)], "has not been written"),
        ([zero(TOP), copy(Y, T)], "has not been written"),
        ([zero(TOP), copy(BOTTOM, MIDDLE)], "has not been written"),
        ([zero(Y), zero(Y)], "twice"),
        ([zero(TOP), zero(MIDDLE)], "twice"),
        ([zero(T.at(0, 0).broadcast((4, 4)))], "twice"),
        ([zero(HUGE.at(0, 0)), zero(HUGE)], "twice"),
        ([zero(X)], "writes to its input"),
        ([zero(constant(np.ones(3, FLOAT)))], "writes to its constant"),
        ([zero(Y.slice(0, range(3)))], "'output' is not complete"),
        ([copy(Y, replace(X, offset=1))], "leaves its buffer"),
        ([copy(Y, replace(X, strides=(-4, 1)))], "leaves its buffer"),
        ([zero(replace(T, shape=(5, 4)))], "leaves its buffer"),
        ([copy(TOP, X)], "shapes"),
        ([p.MatMul(Y, X, X.slice(0, range(3)))], "shapes"),
        ([copy(Y, tensor("input", (4, 4), INT32))], "types"),
        ([p.Map(Y, expr=Literal(INT32, 1) + load(X))], "types"),
        ([p.Map(Y, expr=Load(FLOAT, X, load(X)))], "offset is no integer"),
        ([p.Map(Y, expr=RESULT)], "Argument"),
        ([p.Softmax(Y, X.permute((1, 0)))], "not row-major"),
        ([p.Branch([Y], blocks([zero(Y)], []), FLAG)], "unwritten"),
        ([p.Branch([Y], blocks([zero(T), zero(Y)], [copy(Y, T)]), FLAG)], "has not been written"),
        ([p.Branch([], blocks([zero(T)], [zero(T)]), FLAG), copy(Y, T)], "has not been written"),
        ([p.Branch([Y], blocks([zero(Y)], [zero(Y)]), X)], "condition"),
        ([loop([], [copy(Y, T)], [zero(T)])], "has not been written"),
        ([loop([zero(T)], [copy(T, X)], [])], "twice"),
        ([p.Primitive()], "doesn't know"),
    ],
)
def test_broken_programs_fail(primitives, fault):
    with pytest.raises(InvalidProgramError, match=f"^after a test: .*{fault}"):
        check(primitives)


def test_a_faulty_pass_is_named_in_any_compile(monkeypatch):
    def reverse(program, _options):
        return program.primitives[::-1]

    monkeypatch.setattr(passes, "PASSES", (reverse, *passes.PASSES))
    net = Net()
    net.node("Relu", net.node("Exp", net.input(3), name="first"))
    with pytest.raises(InvalidProgramError, match="after reverse: Map"):
        net.compile()

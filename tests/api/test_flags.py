"""Tests the parsing of options."""

import inspect
import json

import numpy as np
import pytest

import glowbridge
from glowbridge import UsageError
from glowbridge.options import (
    InputShape,
    parse_model_options,
)
from glowbridge.options.table import serialize_fields
from glowbridge.pipeline.model_loader import resolve_state_names

SPELLINGS = (
    *("1,3,8,8", "[1,3,8,8]", "(1, 3, 8, 8)", "1X3X8X8", " 1 x 3 x 8 x 8 ", "[1 3 8 8]"),
    *("torch.Size([1, 3, 8, 8])", "1\u00d73\u00d78\u00d78"),
)


@pytest.mark.parametrize(
    ("given", "name", "shape"),
    [
        ("image:0=1x46x54x3", "image:0", InputShape((1, 46, 54, 3))),
        (["a=x:1=2x3:int64"], "a=x:1", InputShape((2, 3), "int64")),
        ({"x": (1, np.int64(4))}, "x", InputShape((1, 4))),
        ({"x": "7:float"}, "x", InputShape((7,), "float32")),
        *[(f"x={text}", "x", InputShape(())) for text in ("scalar", "()", "[]")],
        *[(f"x={text}", "x", InputShape((2,))) for text in ("2", "(2,)", "[2]")],
        *[(f"a:0={text}", "a:0", InputShape((1, 3, 8, 8))) for text in SPELLINGS],
        *[(given, "", InputShape((1, 3, 8, 8))) for given in (*SPELLINGS, (1, 3, 8, 8))],
        ("(1, 16):int64", "", InputShape((1, 16), "int64")),
    ],
)
def test_shapes(given, name, shape):
    assert parse_model_options(shape=given).shapes == {name: shape}


@pytest.mark.parametrize(
    ("text", "value"),
    [("16000", 16000), ("-0.5", -0.5), ("true", True), ("1,2", [1, 2]), ("[[1],[2]]", [[1], [2]])],
)
def test_constants(text, value):
    assert parse_model_options(const=f"a=b={text}").constants["a=b"].tolist() == value


@pytest.mark.parametrize(
    ("flag", "given"),
    [
        *[("shape", text) for text in ("x", "x=", "=1", "x=1x", "x=1x-3", "x=0", "x=1:str", 5)],
        *[("shape", text) for text in ("1,024", "1x16,000", "[1,3)", "1,,3", "[-1,3]", "", ",")],
        *[("shape", given) for given in ("x[1,3]", ["1x2", "1x3"], (1, -1), "[[1,2],[3]]")],
        *[("shape", {"x": dims}) for dims in ((1.5,), 4, None)],
        *[("dim", text) for text in ("n=four", "n=0", "n=" + "9" * 5000, ["n=1", "n=2"])],
        *[("const", text) for text in ("c=", "c=abc", 'c="a"', "c=[1,[2]]", "c=" + "[" * 99999)],
        *[("state", text) for text in ("h", "h=", {"h": 3})],
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_wrong_value_names_its_flag(flag, given):
    with pytest.raises(UsageError, match=f"--{flag}"):
        parse_model_options(**{flag: given})


def test_the_model_decides_where_a_state_pair_splits():
    options = parse_model_options(state="h=0=out=0")
    assert resolve_state_names(options, {"x", "h=0"}).state_pairs == {"h=0": "out=0"}


def test_the_api_lists_its_options_and_refuses_others():
    assert {"shape", "no_state", "max_ram"} < inspect.signature(
        glowbridge.compile
    ).parameters.keys()
    with pytest.raises(TypeError, match="'shapes'"):
        glowbridge.compile("net.onnx", shapes={})


def test_flags_survive_the_manifest():
    options = parse_model_options(
        shape="x=1x2:int32", dim="n=3", const={"c": -np.inf}, state="h=g", no_state=True
    )
    recorded = json.dumps(serialize_fields(options), allow_nan=False)
    assert parse_model_options(**json.loads(recorded)) == options

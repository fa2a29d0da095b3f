"""The generated C++ is readable: its fields carry the kernels' own names, and its lines fit."""

import json
import re
import subprocess

import pytest
from support.backend import Net, form

from glowbridge.backends.builtin.emit.declarations import declaration
from glowbridge.backends.builtin.emit.portable import joined_kernels, kernels_used_by
from glowbridge.targets.toolchain import CPP_ROOT, ZIG, ZIG_LIB


def children(node, *kinds):
    return [child for child in node.get("inner", ()) if child["kind"].endswith(kinds)]


def names(node, *kinds):
    return [child.get("name") for child in children(node, *kinds)]


CHECK_SYNTAX = [ZIG, "clang", "-xc++", "-std=c++17", "-ffreestanding", "-DGB_LANES=4", "-nostdinc"]
CHECK_SYNTAX += ["-isystem", ZIG_LIB / "include", "-fsyntax-only"]


@pytest.fixture(scope="module")
def top_level():
    """The kernels' top-level declarations, as Clang parses them."""
    command = [*CHECK_SYNTAX, "-Xclang", "-ast-dump=json", "-"]
    dump = subprocess.run(command, input=joined_kernels(), capture_output=True, check=True).stdout
    outer = children(json.loads(dump), "NamespaceDecl")
    unnamed = [inner for namespace in outer for inner in children(namespace, "NamespaceDecl")]
    return [node for namespace in unnamed for node in namespace["inner"]]


def clangs_declarations(top_level):
    """The template parameters and fields of each aggregate and each kernel."""
    for node in top_level:
        template = names(node, "TemplateTypeParmDecl", "NonTypeTemplateParmDecl")
        entity = (
            next(iter(children(node, "CXXRecordDecl", "FunctionDecl")), {}) if template else node
        )
        bases = [base["type"]["qualType"] for base in entity.get("bases", ())]
        fields = bases + names(entity, "FieldDecl", "ParmVarDecl")
        is_aggregate = entity.get("definitionData", {}).get("isAggregate") and fields + template
        if is_aggregate or fields[:1] == ["shape"] or node.get("name") in ("branch", "loop"):
            yield node["name"], template, fields


def test_any_function_or_struct_brings_in_its_header(top_level):
    kinds = ("FunctionDecl", "FunctionTemplateDecl", "CXXRecordDecl", "ClassTemplateDecl")
    declared = {node["name"] for node in top_level if node["kind"] in kinds}
    words = {name for name in declared if name.isidentifier()}
    assert {"matmul", "Lstm", "erf"} <= words
    assert [name for name in words if name.encode() not in kernels_used_by(name)] == []
    assert b"Lstm" not in kernels_used_by("matmul(a, b);  // Lstm")


def test_each_header_includes_what_it_uses():
    headers = (CPP_ROOT / "kernels").glob("*.hpp")
    done = subprocess.run([*CHECK_SYNTAX, "-w", *headers], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_the_labels_are_the_names_in_the_headers_in_order(top_level):
    declarations = clangs_declarations(top_level)
    expected = {name: (template, fields) for name, template, fields in declarations}
    assert {"matmul", "loop", "TiledAxis", "Tiling", "Lstm", "ToomCook"} <= expected.keys()
    for name in ("VectorOf", "StaticShape", "Region", "task_of"):  # The emitter never labels these.
        del expected[name]
    found = {name: declaration(name) for name in expected}
    assert {name: (d.template_parameters, [*d.fields]) for name, d in found.items()} == expected


@pytest.fixture(scope="module", params=["speed", "size"])
def source(request):
    net = Net()
    window = {"pads": [1, 0, 1, 0], "strides": [3, 1], "dilations": [1, 2], "group": 2}
    x = net.node("Conv", net.input(1, 18, 20, 11), net.noise(26, 9, 5, 2), **window)
    x = net.node("ReduceMean", net.node("MaxPool", x, kernel_shape=[2, 2]), [2], keepdims=0)
    x = net.node("Transpose", x, perm=[2, 0, 1])
    net.node("LSTM", x, net.noise(1, 28, 26), net.noise(1, 28, 7), hidden_size=7)
    return net.compile(form(request.param, lanes=4)).extra_files["net.layers.inc"].decode()


def test_each_number_stands_after_its_own_label(source):
    text = " ".join(source.split())
    y = "/*inputs=*/20, /*outputs=*/6, /*taps=*/5, /*stride=*/3, /*dilation=*/1, /*pad=*/1,"
    x = "/*inputs=*/11, /*outputs=*/9, /*taps=*/2, /*stride=*/1, /*dilation=*/2, /*pad=*/0,"
    assert f"/*y=*/{{{y}" in text and f"/*x=*/{{{x}" in text
    assert "/*groups=*/2, /*group_pitch=*/9, /*channels=*/9," in text and "/*filters=*/13," in text
    assert "/*time_steps=*/8, /*batch=*/1, /*inputs=*/26, /*hidden=*/7," in text
    assert "/*kPeepholes=*/false, /*kCoupled=*/false," in text


def test_no_number_in_a_descriptor_or_a_call_lacks_a_label(source):
    parts = re.findall(r"(?ms)^constexpr .*?;|^(?:GB_KERNEL )?int layers.*?return 0;", source)
    code = re.sub(r"//.*|at<\w+>\(\w+, \d+\)|return 0;", "", "\n".join(parts))
    labelled, bare = (
        re.findall(rf"{before}(?:\d|true|false)", code) for before in (r"=\*/", r"[^\w/.]")
    )
    assert len(labelled) > 80 and not bare


def test_the_layers_come_in_order_under_their_names_with_their_shapes(source):
    comments = "\n".join(re.findall(r"(?m)^ +// .*", source))
    layers = r'"Conv0_0".*-> 1x6x9x26.*"MaxPool1_0".*-> 1x5x8x26.*"ReduceMean2_0".*"LSTM4_0"'
    assert re.search(layers, comments, re.DOTALL)


def test_no_line_is_longer_than_100_columns(source):
    assert max(map(len, source.splitlines())) <= 100

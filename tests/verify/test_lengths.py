"""Verification finds the faults that show only at some run-time lengths, and only real ones."""

import numpy as np
import onnx_ir as ir
import pytest
from support.faults import plant
from support.open_models import (
    SEQUENCE_DIMS,
    parsed,
    ramp_model,
    sequence_model,
    threshold_model,
)

import glowbridge
from glowbridge.backends import builtin
from glowbridge.core.errors import BlockedError, InputError
from glowbridge.options import parse_build_options, parse_model_options
from glowbridge.pipeline import compile_model, verify_existing_bundle
from glowbridge.verify.verifier import Verifier

slow = pytest.mark.slow


def compiled(model, folder, **options):
    build = parse_build_options(name="net")
    return compile_model(model, None, folder, parse_model_options(**options), build)


def plant_code(monkeypatch, before="", after=""):
    """Run C++ around the entry point. It sees `seq` and `io`, and the offsets of the outputs."""
    emit = builtin.emit

    def faulty(calls, offsets, build, longest, state, lengths):
        places = {b.name: at for b, at in offsets.items() if b.role in ("input", "output")}
        places |= {repr(n).replace(" + ", "_"): offsets[b] for n, b in lengths.items()}
        known = f"uint8_t* io = mutableWeight; int& seq = *(int*)(io + {places['seq']});"
        source = emit(calls, offsets, build, longest, state, lengths)
        source = source.replace(
            "  if (int status = gb::check_lengths",
            f"{known}{before.format(**places)}\n  if (int status = gb::check_lengths",
            1,
        )
        start = source.index('extern "C"')
        ending = source[start:].replace("  return 0;", f"{after.format(**places)} return 0;", 1)
        return source[:start] + ending

    monkeypatch.setattr(builtin, "emit", faulty)


@pytest.fixture
def not_localized(monkeypatch):
    monkeypatch.setattr(Verifier, "with_fault_localized", lambda self, failed, recipe: failed)


FAULTS = {
    "shortest": ("", "if (seq == 1) *(float*)(io + {top}) += 1;", "at past=\\d, seq=1,"),
    "longest": ("", "if (seq == 45) *(float*)(io + {top}) += 1;", "seq=45,"),
    "reads a NaN": ("", "*(float*)(io + {top}) += 0 * ((float*)(io + {gain}))[44];", "gives nan"),
    "drops a NaN": (
        "",
        "float &top = *(float*)(io + {top}), last = ((float*)(io + {gain}))[44];"
        "if (seq < 45 && last > 1e9f) top = last;",
        "edges of the lengths",
    ),
    "wrong length": ("", "if (seq == 9) --*(int*)(io + {past_seq});", "'joined' is float32 2x"),
    "no length": ("", "*(int*)(io + {past_seq}) = -1;", "left the length 'past \\+ seq' at -1"),
    "clamps": ("if (seq > 45) seq = 45;", "", "seq=46, which is out of bounds, run returns 0"),
    "writes first": ("io[{top}] = 0;", "", "writes to the bundle's memory before it fails"),
}


@pytest.mark.usefixtures("not_localized")
@pytest.mark.parametrize(
    "fault", [pytest.param(x, marks=() if x == "drops a NaN" else slow) for x in FAULTS]
)
def test_a_fault_is_found(tmp_path, monkeypatch, fault):
    before, after, message = FAULTS[fault]
    plant_code(monkeypatch, before, after)
    with pytest.raises(glowbridge.GlowbridgeError, match=message):
        glowbridge.compile(sequence_model(), output=tmp_path, name="net", dim=SEQUENCE_DIMS)


@slow
@pytest.mark.usefixtures("not_localized")
def test_the_edges_are_the_back_ends_own(tmp_path, monkeypatch):
    dims = SEQUENCE_DIMS | {"seq": "1..701"}
    plan = compiled(sequence_model(), tmp_path, dim=dims).manifest.plan
    source = (tmp_path / "net.layers.inc").read_text()
    rows = int(source.partition("kTileRows")[2].partition("kTileRows")[2].strip("=*/ ")[0])
    # The product has two rows for each position.
    assert plan.tile_edges["seq"][0] == -(-rows // 2)
    last = max(plan.tile_edges["seq"])
    plant_code(monkeypatch, after=f"if (seq == {last - 1}) *(float*)(io + {{top}}) += 1;")
    assert f"seq={last - 1}," in compiled(sequence_model(), tmp_path, dim=dims).verification.reason


@slow
def test_a_loader_that_ignores_a_bound_is_found(tmp_path, monkeypatch):
    from glowbridge.bundle.loader import assembly

    render = assembly.render_sources

    def faulty(context):
        files = render(context)
        return files | {"net.hpp": files["net.hpp"].replace(b" || n > NET_seq_length_MAX", b"")}

    monkeypatch.setattr(assembly, "render_sources", faulty)
    reason = compiled(sequence_model(), tmp_path, dim=SEQUENCE_DIMS).verification.reason
    assert "the status of set_seq_length(46) is 0 and not 3" in reason


@slow
def test_a_fault_is_localized_at_its_length(tmp_path, monkeypatch):
    model = parsed(
        """net (float[seq, 4] x) => (float[4] y) <int64[1] time = {0}, int64[1] end = {99}> {
            bent = Tanh(x)
            all = Slice(bent, time, end, time)
            total = ReduceSum<keepdims = 0>(all, time)
            y = Sigmoid(total)
        }"""
    )

    def take_the_mean(graph):
        next(node for node in graph if node.name == "total").op_type = "ReduceMean"

    plant(monkeypatch, take_the_mean)
    assert compiled(model, tmp_path, dim={"seq": "1..9"}).verification.fault.layer == "total"


def test_outputs_that_are_always_empty_are_no_pass(tmp_path):
    model = parsed(
        """net (float[3] x) => (int64[1, ?] places) <float wanted = {0.123}> {
            kept = Equal(x, wanted)
            places = NonZero(kept)
        }"""
    )
    verification = compiled(model, tmp_path).verification
    assert verification.status == "unverified" and "'places' empty" in verification.reason
    real = {"x": np.array([0, 0.123, 1], np.float32)}
    assert verify_existing_bundle(tmp_path, inputs=real).status == "passed"


def with_threshold(threshold):
    def change(graph):
        value = next(node for node in graph if node.name == "kept").inputs[1]
        value.const_value = ir.tensor(np.array(threshold, np.float32), name=value.name)

    return change


@slow
def test_a_fault_before_empty_outputs_is_found(tmp_path, monkeypatch):
    model = parsed(
        """net (float[1, 6, 4] boxes, float[1, 1, 6] x) => (int64[?, 3] kept)
            <int64[1] most = {3}, float[1] overlap = {0.5}, float[1] least = {2}> {
            scores = Sigmoid(x)
            kept = NonMaxSuppression(boxes, scores, most, overlap, least)
        }"""
    )
    assert compiled(model, tmp_path).verification.status == "unverified"
    plant(monkeypatch, lambda graph: setattr(graph.node("scores"), "op_type", "Tanh"))
    assert "output 'scores' differs" in compiled(model, tmp_path).verification.reason


@slow
def test_steps_of_many_lengths_equal_one_long_run(tmp_path):
    w, r = np.random.default_rng(0).normal(size=(2, 1, 12, 4)).astype(np.float32)
    text = """net (float[seq, bins, 4] x) => (float[seq, 1, 1, 4] y) <int64[1] axis = {1}> {
        pooled = ReduceMean(x, axis)
        y = GRU<hidden_size = 4>(pooled, w, r)
    }"""
    dims = {"seq": "1..9", "bins": "1..3"}
    verification = compiled(parsed(text, w=w, r=r), tmp_path, dim=dims).verification
    assert verification.status == "passed"
    assert verification.checks[-1].name == "steps against one long run"


def test_a_missing_bound_is_the_only_blocker(tmp_path):
    with pytest.raises(BlockedError) as refusal:
        compiled(ramp_model(), tmp_path, dim={"n": "1..6"})
    assert [blocker.subject for blocker in refusal.value.blockers] == ["layer 'steps' (Range)"]


@slow
def test_a_near_tie_may_change_a_count(tmp_path, monkeypatch):
    # An input of zero scores exactly 0.5, which the bundle's threshold now lets through.
    plant(monkeypatch, with_threshold(np.nextafter(np.float32(0.5), np.float32(0))))
    verification = compiled(threshold_model(0.5), tmp_path).verification
    assert verification.status == "passed" and "rounding alone" in verification.checks[0].refusal


@slow
def test_a_wrong_count_fails(tmp_path, monkeypatch):
    plant(monkeypatch, with_threshold(0.69))
    verification = compiled(threshold_model(0.7), tmp_path).verification
    assert "output 'places' is int64 1x" in verification.reason
    assert verification.fault.layer == "kept"


def test_an_input_beyond_the_users_bound_is_no_failure(tmp_path):
    result = compiled(ramp_model(), tmp_path, dim={"n": "1..6", "frames": "0..20"})
    assert result.verification.status == "passed"
    assert "out of its bounds" in result.verification.checks[0].refusal
    bundle = glowbridge.load(tmp_path)
    assert bundle.run(x=[1.5, -1])["ramp"].tolist() == [0, 2.5, 5]
    with pytest.raises(InputError, match="'frames' has room for 0 to 20"):
        bundle.run(x=[21])


@slow
@pytest.mark.usefixtures("not_localized")
def test_refusing_a_length_within_its_bound_fails(tmp_path, monkeypatch):
    emit = builtin.emit
    monkeypatch.setattr(builtin, "emit", lambda *given: emit(*given).replace("{20}", "{10}"))
    result = compiled(ramp_model(), tmp_path, dim={"n": "1..6", "frames": "0..20"})
    assert result.verification.status == "failed"
    assert "out of its bounds" in result.verification.reason

"""What a module changes and reads again is state: steps equal consecutive calls of it."""

import copy
import itertools
import math
from collections import defaultdict, deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.graphs import noise
from torch import nn

import glowbridge
from glowbridge import pipeline
from glowbridge.core.errors import ModelError, VerificationError
from glowbridge.frontend.pytorch.state.discovery import StateDiscovery
from glowbridge.frontend.pytorch.state.module_state import ModuleState

STEPS = 6
CALLS = 0


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Made(nn.Module):
    """A module from a function of itself and its input, with these attributes."""

    def __init__(self, step, buffers=(), **attributes):
        super().__init__()
        self.mix, self.step = nn.Linear(3, 3), step
        for name, value in attributes.items():
            (self.register_buffer if name in buffers else self.__setattr__)(name, value)

    def forward(self, x):
        return self.step(self, x)


class Sum(nn.Module):
    """Many modules in one, so that one compile checks them all."""

    def __init__(self, **parts):
        super().__init__()
        for name, part in parts.items():
            self.add_module(name, part)

    def forward(self, x):
        return {name: part(x) for name, part in self.named_children()}


def assigned(self, x):
    self.level = 0.9 * self.level + 0.1 * self.mix(x)
    return x - self.level


def in_place(self, x):
    before = self.level.clone()
    self.level.mul_(0.5).add_(x)
    return before


def through_data(self, x):
    self.level.data = self.level.data * 0.5
    self.level.data += x
    return self.level * 2


def peak(self, x):
    self.level = torch.maximum(self.level, 60 * x)
    return self.level + x


def counted(self, x):
    before = self.calls
    self.calls += 1
    self.phase += 0.1
    return x * before / self.calls + torch.sin(x + self.phase)


def recurrent(self, x):
    y, self.hidden = self.lstm(x, self.hidden)
    return y


def delayed(self, x):
    oldest = self.line[0]
    self.line.append(x)
    return oldest + x


def ring(self, x):
    oldest = self.ring[:, self.at].clone()
    self.ring[:, self.at] = x
    self.ring[0, -1, self.at % 3] = 5
    self.at = (self.at + 1) % 4
    return oldest + x


def nested(self, x):
    self.box.parts["sum"] = self.box.parts["sum"] + x
    return self.box.parts["sum"] * self.box.parts["gain"]


def from_zero(self, x):
    self.total = self.total + x
    return self.total


def cached(self, x):
    if self.table is None:
        self.table = torch.arange(3.0).cos()
    self.last = y = x * self.table
    self.log.append(y)
    self.calls += 1
    self.seen.add_(x.sum())
    return y


def from_first(self, x):
    self.level = x if self.level is None else (self.level + x) / 2
    return self.level * 2


def skipping_first(self, x):
    if not hasattr(self, "warm"):
        self.warm = True
        return x * 0
    return self.mix(x)


def assert_steps_equal_calls(module, twin=None, **flags):
    twin = twin or copy.deepcopy(module).eval()
    bundle = glowbridge.compile(module, noise(1, 3), **flags)
    inputs = [noise(1, 3, seed=step) for step in range(STEPS)]
    with torch.no_grad():
        expected = [copy.deepcopy(twin(torch.from_numpy(x.copy()))) for x in inputs]
    for _ in range(2):
        for x, wanted in zip(inputs, expected, strict=True):
            outputs = bundle.step(x=x)
            for name, array in (wanted if isinstance(wanted, dict) else {"output": wanted}).items():
                np.testing.assert_allclose(outputs[name], array, atol=1e-5, err_msg=name)
        bundle.reset()
    return bundle


def states(bundle):
    return sorted(state.input for state in bundle.manifest.states)


@pytest.mark.slow
def test_every_kind_of_attribute_is_carried_under_its_own_name(tmp_path):
    ones = torch.ones(1, 3)
    module = Sum(
        a=Made(assigned, ["level"], level=ones.clone()),
        b=Made(in_place, ["level"], level=ones.clone()),
        c=Made(assigned, level=ones.clone()),
        d=Made(through_data, level=nn.Parameter(ones.clone())),
        e=Made(peak, ["level"], level=61 * ones),
        f=Made(counted, calls=2, phase=0.5),
        g=Made(recurrent, lstm=nn.LSTM(3, 2), hidden=None),
        h=Made(delayed, line=deque([ones * 2, ones * 3], maxlen=2)),
        i=Made(nested, box=SimpleNamespace(parts={"sum": ones.clone(), "gain": 2})),
        j=Made(from_zero, total=1),
        k=Made(cached, ["seen"], table=None, log=[], calls=0, seen=torch.zeros(())),
        r=Made(ring, ring=torch.rand(1, 4, 3), at=1),
        weight_norm=nn.utils.weight_norm(nn.Linear(3, 3)),
    )
    module.weight_norm.weight.detach_()  # so that the module can be copied
    bundle = assert_steps_equal_calls(module, output=tmp_path)
    assert states(bundle) == [
        *("a.level", "b.level", "c.level", "d.level", "e.level", "f.calls", "f.phase"),
        *("g.hidden_0", "g.hidden_1", "h.line_0", "h.line_1", "i.box.parts_sum", "j.total"),
        *("r.at", "r.ring"),
    ]
    assert pipeline.verify_existing_bundle(tmp_path).status == "passed"


def logging(self, x):
    self.by_name["y"].append(x)
    self.by_call.setdefault(len(x), {}).setdefault("y", []).append(x)
    if "y" not in self.mixed["logs"]:
        self.mixed["logs"]["y"] = []
    self.mixed["logs"]["y"].append(x)
    self.mixed["sum"] = self.mixed["sum"] + x
    return self.mixed["sum"]


def shifting(self, x):
    y = x + 0.5 * self.y4
    self.y4, self.y3, self.y2, self.y1 = self.y3, self.y2, self.y1, y
    return y


def halves(self, x):
    return self.left.add_(x) * self.right.sub_(x)


@pytest.mark.slow
def test_logs_in_dicts_and_aliased_initial_values():
    zeros, both, taps = torch.zeros(1, 3), torch.ones(2, 1, 3), ("y1", "y2", "y3", "y4")
    module = Sum(
        a=Made(logging, by_name=defaultdict(list), by_call={}, mixed={"sum": zeros, "logs": {}}),
        b=Made(shifting, **dict.fromkeys(taps, zeros)),
        c=Made(shifting, **dict.fromkeys(taps, 0)),
        d=Made(delayed, line=deque([torch.ones(1, 3)] * 5, maxlen=5)),
        e=Made(halves, both=both, left=both[0], right=both[1]),
    )
    assert states(assert_steps_equal_calls(module)) == [
        "a.mixed_sum",
        *(f"{part}.{tap}" for part in "bc" for tap in taps),
        *(f"d.line_{place}" for place in range(5)),
        *("e.left", "e.right"),
    ]
    assert not module.a.by_name and not module.a.by_call and not module.a.mixed["logs"]


def test_an_output_that_only_steps_vary_gets_no_warning(caplog):
    def step(self, x):
        y, self.older, self.old = self.older, self.old, x
        return y

    assert_steps_equal_calls(Made(step, old=torch.zeros(1, 3), older=torch.zeros(1, 3)))
    assert "constant" not in caplog.text


@pytest.mark.slow
def test_python_numbers_are_computed_as_doubles():
    def step(self, x):
        self.phase += 0.3
        self.calls += 1
        return {
            "sum": torch.sin(self.phase + torch.arange(3)),
            "product": x + 17.3 * self.calls % math.tau,
            "quotient": x + self.calls / 7 % 1,
            "tensor": torch.sin(torch.as_tensor(self.phase)) * torch.tensor([self.phase]).cos(),
        }

    assert_steps_equal_calls(Made(step, phase=0.0, calls=10**8))


@pytest.mark.parametrize(
    ("module", "names"),
    [
        (lambda: Made(from_first, level=None), ["level", "started"]),
        (lambda: Made(skipping_first), ["started"]),
    ],
)
@pytest.mark.slow
def test_a_first_call_that_is_unlike_the_others(module, names):
    assert states(assert_steps_equal_calls(module())) == names


@pytest.mark.slow
def test_a_kept_lstm_state_streams():
    module = Made(recurrent, lstm=nn.LSTM(3, 2), hidden=None)
    bundle, x = glowbridge.compile(module, noise(4, 3)), noise(7, 3)
    steps = np.concatenate([bundle.step(x=part)["output"] for part in (x[:4], x[4:5], x[5:])])
    np.testing.assert_allclose(steps, module(torch.from_numpy(x)).detach(), atol=1e-5)


def test_a_global_is_state_and_is_put_back():
    def step(self, x):
        global CALLS
        CALLS += 1
        return x * CALLS

    bundle, x = glowbridge.compile(Made(step), noise(1, 3)), noise(1, 3)
    assert CALLS == 0
    np.testing.assert_allclose([bundle.step(x=x)["output"] for _ in range(2)], [x, 2 * x])


def test_the_state_of_an_exported_program(tmp_path):
    module = Sum(a=Made(in_place, ["level"], level=torch.ones(1, 3))).eval()
    twin = copy.deepcopy(module)
    torch.export.save(torch.export.export(module, (torch.ones(1, 3),)), tmp_path / "net.pt2")
    assert states(assert_steps_equal_calls(tmp_path / "net.pt2", twin)) == ["a.level"]


def test_a_cut_model_keeps_the_state_that_it_reads():
    module = Sum(a=Made(assigned, level=torch.ones(1, 3)), b=Made(from_zero, total=0))
    twin = Sum(a=copy.deepcopy(module.a))
    assert states(assert_steps_equal_calls(module, twin, output_tensor="a")) == ["a.level"]


def test_no_state_starts_every_call_from_the_module_as_it_is():
    module, x = Made(assigned, level=torch.ones(1, 3)), noise(1, 3)
    bundle = glowbridge.compile(module, x, no_state=True)
    expected = module(torch.from_numpy(x)).detach()
    for _ in range(2):
        np.testing.assert_allclose(bundle.step(x=x)["output"], expected, atol=1e-6)


def test_verification_sees_state_that_was_missed(monkeypatch):
    monkeypatch.setattr(StateDiscovery, "state", lambda *_: ModuleState())
    with pytest.raises(VerificationError, match=r"consecutive calls.*step 2"):
        glowbridge.compile(Made(assigned, level=torch.ones(1, 3)), noise(1, 3))


def growing(self, x):
    self.history.append(x)
    return sum(self.history)


def joining(self, x):
    self.history = torch.cat([self.history, x])
    return self.history.sum(0)


def branching(self, x):
    self.calls += 1
    return x if self.calls > 1000 else -x


def indexing(self, x):
    self.ring[self.at] = x
    self.at = (self.at + 1) % 4
    return self.ring[: self.at + 1].sum(0)


def through_math(self, x):
    self.phase += 0.3
    return x * math.sin(self.phase)


def through_view(self, x):
    y = x + self.head
    self.line[:] = torch.cat([self.line[1:], y])
    return y


def in_numpy(self, x):
    self.array += 1
    return x + torch.from_numpy(self.array)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (lambda: Made(growing, history=[]), "'history'.*length"),
        (lambda: Made(joining, history=torch.zeros(0, 3)), "'history'.*shape"),
        (lambda: Made(branching, calls=0), "'calls'.*`if`"),
        (lambda: Made(indexing, ring=torch.zeros(4, 1, 3), at=0), "'at'.*slice"),
        (lambda: Made(through_math, phase=0.0), "'phase'.*math module"),
        (lambda: Made(through_view, line=(z := torch.zeros(2, 3)), head=z[0]), "'head' share"),
        (lambda: Made(in_numpy, array=np.zeros(3, "f")), "'array'.*ndarray"),
        (lambda: Made(lambda m, x: x * next(m.count), count=itertools.count()), "other results"),
    ],
)
def test_what_cannot_be_carried_is_refused_by_name(module, message):
    with pytest.raises(ModelError, match=message):
        glowbridge.compile(module(), noise(1, 3))


def test_state_in_torchscript_is_refused_by_name():
    class Smoother(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("level", torch.ones(1, 3))
            self.calls = 0

        def forward(self, x):
            self.calls += 1
            return self.level.add_(x) * self.calls

    module = torch.jit.script(Smoother())
    with pytest.raises(ModelError, match=r"'level', 'calls'.*TorchScript"):
        glowbridge.compile(module, noise(1, 3))
    assert module.calls == 0 and (module.level == 1).all()


class Accumulating(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.calls = nn.Linear(3, 3), 0

    def forward(self, x, total, kept):
        self.calls += 1
        kept["last"], last = x, kept["last"]
        return total.add_(self.mix(x)) / self.calls + last


def test_arguments_that_are_updated_in_place_are_state():
    module, total, kept = Accumulating(), torch.zeros(1, 3), {"last": torch.zeros(1, 3)}
    bundle = glowbridge.compile(module, (noise(1, 3), total, kept))
    assert states(bundle) == ["calls", "kept_last", "total"] and not total.any()
    for step in range(STEPS):
        x = noise(1, 3, seed=step)
        expected = module(torch.from_numpy(x), total, kept).detach()
        np.testing.assert_allclose(bundle.step(x=x)["output"], expected, atol=1e-5)


def test_an_only_input_that_is_overwritten_before_the_first_layer_is_data():
    bundle = assert_steps_equal_calls(Made(lambda self, x: self.mix(x.sub_(0.5).relu_())))
    assert not states(bundle) and len(bundle.manifest.outputs) == 1


def test_an_argument_that_grows_is_refused_by_name():
    class Appending(nn.Module):
        def forward(self, x, past):
            past.append(x)
            return sum(past)

    with pytest.raises(ModelError, match="argument 'past'"):
        glowbridge.compile(Appending(), (noise(3), [noise(3)]))


def test_the_users_lists_are_left_as_they_were():
    module = Made(cached, ["seen"], table=None, log=["mine"], calls=0, seen=torch.zeros(()))
    log, features, by_name = module.log, [], {}
    module.mix.register_forward_hook(lambda _layer, _inputs, y: features.append(y))
    module.register_forward_hook(lambda layer, _inputs, y: by_name.update(y=layer.mix(y)))
    before = dict(vars(module))
    assert not glowbridge.compile(module, noise(1, 3)).manifest.states
    assert module.log is log and log == ["mine"] and not features and not by_name
    assert vars(module) == before and module.seen == 0

"""Loading a checkpoint gives what `module.load_state_dict(torch.load(...))` gives."""

import argparse
from collections import defaultdict

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.utils import parametrizations

import glowbridge
from glowbridge.core.errors import ModelError
from glowbridge.frontend.pytorch.checkpoint.selection import load_weights
from glowbridge.frontend.pytorch.checkpoint.state_dicts import find_state_dicts
from glowbridge.frontend.pytorch.safety.pickles import load_trusted, load_weights_only

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:pickle_load_args")

X = torch.linspace(-1, 2, 6).reshape(2, 3)


class Versioned(nn.Linear):
    """Its first version subtracted the bias."""

    _version = 2

    def __init__(self):
        super().__init__(3, 3)

    def _load_from_state_dict(self, weights, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            weights[f"{prefix}bias"].neg_()
        super()._load_from_state_dict(weights, prefix, metadata, *rest)


class Flagged(Versioned):
    """It keeps an old checkpoint's weights, and computes as it did then."""

    sign = 1

    def _load_from_state_dict(self, weights, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            self.sign = -1
        nn.Linear._load_from_state_dict(self, weights, prefix, metadata, *rest)

    def forward(self, x):
        return super().forward(x) * self.sign


class Insisting(Versioned):
    """It refuses a checkpoint with no version, and its first version had another key."""

    def _load_from_state_dict(self, weights, prefix, metadata, *rest):
        if metadata["version"] < 2:
            weights[f"{prefix}bias"] = -weights.pop(f"{prefix}offset")
        nn.Linear._load_from_state_dict(self, weights, prefix, metadata, *rest)


class Extra(nn.Module):
    def __init__(self, state=None):
        super().__init__()
        self.state = state

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


class Holder(nn.Module):
    def __init__(self, **parts):
        super().__init__()
        for name, part in parts.items():
            self.add_module(name, part)

    def forward(self, x):
        for part in self.children():
            x = part(x)
        return x


def nested():
    # A layer of its own is called `module`, as a wrapper's is.
    return Holder(first=Versioned(), norm=nn.BatchNorm1d(3), block=Holder(module=Versioned()))


@pytest.fixture
def loaded(tmp_path):
    def load(build, content):
        torch.save(content, path := tmp_path / "saved.pth")
        return load_weights(build, find_state_dicts(load_weights_only(path)), path)[0]

    return load


@pytest.fixture
def through_safetensors(tmp_path):
    def load(build, module):
        safetensors.torch.save_model(module, path := tmp_path / "saved.safetensors")
        tables = find_state_dicts(safetensors.torch.load_file(path))
        return load_weights(build, tables, path, keeps_versions=False)[0]

    return load


def assert_same(module, expected):
    torch.testing.assert_close(module.eval()(X), expected.eval()(X), rtol=0, atol=0)


WRAPPINGS = {
    "plain": lambda module: module.state_dict(),
    "nested": lambda module: {"epoch": 3, "run": {"state_dict": module.state_dict()}},
    "parallel": lambda module: nn.DataParallel(module).state_dict(),
    "compiled": lambda module: Holder(_orig_mod=nn.DataParallel(module)).state_dict(),
    "prefixed": lambda module: Holder(net=Holder(body=module)).state_dict(),
    "lightning": lambda module: {"state": Holder(model=module, loss=nn.PReLU()).state_dict()},
}


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("build", [Versioned, Flagged, nested])
@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_versions_follow_their_layers(wrapping, build, version, loaded):
    saved, expected = build(), build()
    for part in saved.modules():
        if isinstance(part, Versioned):
            part._version = version
    module = loaded(build, WRAPPINGS[wrapping](saved))
    expected.load_state_dict(saved.state_dict())
    assert_same(module, expected)


def test_a_wrapper_that_only_the_module_has(loaded):
    saved = nested()
    assert_same(loaded(lambda: nn.DataParallel(nested()), saved.state_dict()).module, saved)


@pytest.mark.slow
def test_the_bundle_of_a_versioned_module(tmp_path):
    torch.save((saved := Versioned()).state_dict(), tmp_path / "net.pth")
    flags = {"module": f"{__file__}:Versioned", "shape": "input=2x3"}
    bundle = glowbridge.compile(tmp_path / "net.pth", **flags)
    np.testing.assert_allclose(bundle.run(input=X.numpy())["output"], saved(X).detach(), atol=1e-6)

    safetensors.torch.save_model(saved, tmp_path / "net.safetensors")
    with pytest.raises(ModelError, match=r"which version of Versioned.*'bias'.*torch.save"):
        glowbridge.compile(tmp_path / "net.safetensors", **flags)


@pytest.mark.parametrize(("build", "changed"), [(nested, "first.bias"), (Flagged, "sign")])
def test_safetensors_is_refused_where_the_version_matters(build, changed, through_safetensors):
    with pytest.raises(ModelError, match=f"which version.*'{changed}'"):
        through_safetensors(build, build())


def spectral():
    return Holder(mix=nn.utils.spectral_norm(nn.Linear(3, 3)), norm=nn.BatchNorm1d(3))


@pytest.mark.parametrize("build", [Insisting, spectral])
def test_safetensors_loads_where_the_version_is_plain_or_idle(build, through_safetensors):
    assert_same(through_safetensors(build, saved := build()), saved)


def test_a_plain_dict_loads_as_in_pytorch(loaded):
    weights, expected = dict(Versioned().state_dict()), Versioned()
    module = loaded(Versioned, weights)
    expected.load_state_dict(weights)
    assert_same(module, expected)


@pytest.mark.parametrize(
    "state",
    [2.5, "text", None, (1, [2]), {"weight": torch.ones(3, 3), "n": {3}}, torch.arange(4), b"ab"],
)
@pytest.mark.parametrize("wrapping", ["plain", "nested", "parallel", "lightning"])
def test_extra_state_is_loaded(wrapping, state, loaded):
    saved = Holder(mix=nn.Linear(3, 3), extra=Extra(state))
    build = lambda: Holder(mix=nn.Linear(3, 3), extra=Extra(torch.zeros(1)))  # noqa: E731
    assert repr(loaded(build, WRAPPINGS[wrapping](saved)).extra.state) == repr(state)


def test_extra_state_alone_and_where_it_does_not_fit(loaded):
    assert loaded(Extra, Extra(3).state_dict()).state == 3
    with pytest.raises(ModelError, match="not in Linear: '_extra_state'"):
        loaded(lambda: nn.Linear(3, 3), nn.Linear(3, 3).state_dict() | {"_extra_state": 3})


@pytest.mark.parametrize("state", [np.float32(0), [argparse.Namespace()], defaultdict(list)])
def test_extra_state_is_never_a_stand_in(state, loaded, tmp_path):
    with pytest.raises(ModelError, match=r"'_extra_state'.*--trust-pickle"):
        loaded(Extra, Extra(state).state_dict())
    tables = find_state_dicts(load_trusted(path := tmp_path / "saved.pth", None))
    assert repr(load_weights(Extra, tables, path)[0].state) == repr(state)


def test_settings_may_lie_beside_the_weights(loaded):
    weights = (saved := Versioned()).state_dict()
    weights.update(epoch=3, args=argparse.Namespace(rate=1))
    assert_same(loaded(Versioned, weights), saved)


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_an_old_weight_norm_checkpoint(wrapping, loaded):
    def normed(norm):
        return norm(nn.Linear(3, 3, bias=False))

    saved = normed(nn.utils.weight_norm)
    content = WRAPPINGS[wrapping](saved)
    assert_same(loaded(lambda: normed(parametrizations.weight_norm), content), saved)


class Flattened(nn.Linear):
    """It once held a convolution under `net`, whose weights were transposed."""

    def __init__(self):
        super().__init__(3, 3, bias=False)

    def load_state_dict(self, weights):
        if "net.weight" in weights:
            weights = {"weight": weights["net.weight"].T}
        super().load_state_dict({"weight": weights["weight"].reshape(3, 3)})


@pytest.mark.parametrize(("key", "shape"), [("net.weight", (3, 3)), ("weight", (3, 3, 1))])
def test_the_modules_own_conversion_comes_before_any_of_ours(key, shape, loaded):
    weights, expected = {key: torch.randn(shape)}, Flattened()
    expected.load_state_dict(weights)
    assert_same(loaded(Flattened, weights), expected)


def test_two_old_checkpoints_in_one_file_are_rivals(loaded):
    content = {k: nn.utils.weight_norm(nn.Linear(3, 3)).state_dict() for k in ("model", "ema")}
    with pytest.raises(ModelError, match=r"several.*'model'.*'ema'"):
        loaded(lambda: parametrizations.weight_norm(nn.Linear(3, 3)), content)


def tied(share):
    module = Holder(first=nn.Linear(3, 3), second=nn.Linear(3, 3))
    module.second.weight = share(module.first.weight)
    return module


@pytest.mark.parametrize("share", [lambda w: w, lambda w: nn.Parameter(w.data)])
def test_tied_weights_need_one_key(share, through_safetensors):
    assert_same(through_safetensors(lambda: tied(share), saved := tied(share)), saved)
    with pytest.raises(ModelError, match=r"missing from the file: 'second\.weight'"):
        through_safetensors(lambda: tied(lambda w: nn.Parameter(w.clone())), saved)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_a_converted_quantized_module(loaded):
    def build():
        ao = torch.ao.quantization
        module = nn.Sequential(ao.QuantStub(), nn.Linear(3, 3), ao.DeQuantStub()).eval()
        module.qconfig = ao.default_qconfig
        (module := ao.prepare(module))(torch.randn(8, 3))
        return ao.convert(module)

    assert_same(loaded(build, (saved := build()).state_dict()), saved)


def test_a_scripted_module(loaded):
    saved = nn.Linear(3, 3)
    assert_same(loaded(lambda: torch.jit.script(nn.Linear(3, 3)), saved.state_dict()), saved)

"""Makes the back end compile something other than the model, as a bug in it would."""

from dataclasses import replace

import onnx_ir as ir

from glowbridge.backends import builtin


def plant(monkeypatch, change):
    """Have `change` edit a copy of the graph that the back end is given."""
    compile_network = builtin.compile_network

    def faulty(network, *arguments):
        model = network.model.clone()
        change(model.graph)
        return compile_network(replace(network, model=model), *arguments)

    monkeypatch.setattr(builtin, "compile_network", faulty)


def edit_weights(value, edit):
    array = value.const_value.numpy().copy()
    edit(array)
    value.const_value = ir.tensor(array, name=value.name)


def wrong_weight(random):
    """A change to one weight, anywhere in a matrix or a filter."""

    def spoil(array):
        array.flat[random.integers(array.size)] += 0.25

    def change(graph):
        weights = [v for v in graph.initializers.values() if v.dtype == ir.DataType.FLOAT]
        weights = [v for v in weights if len(v.shape) > 1]
        edit_weights(weights[random.integers(len(weights))], spoil)

    return change

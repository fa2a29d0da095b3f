"""Gives a TensorFlow Lite model's tensors short, unique names. The file refers to them by index."""

from typing import Any

from glowbridge.core.strings import short_layer_name
from glowbridge.options import ModelOptions


def name_tensors(model: Any, options: ModelOptions) -> None:
    """Makes the names unique across all subgraphs, as ONNX needs, and shortens the joined ones.

    The converter names a fused layer `a;b;c`, after all the operations that went into it, and `a`
    is the one that gives the result. Inputs and outputs keep their whole names, and so does a
    tensor that the options call by its whole name.
    """
    taken: set[str] = set()
    for number, graph in enumerate(model.subgraphs):
        graph.name = f"subgraph{number}".encode()
        for index, tensor in enumerate(graph.tensors):
            tensor.name = _unique((tensor.name or b"").decode(errors="replace"), index, taken)

    main = model.subgraphs[0]
    kept_float = options.quantize.keep_float if options.quantize else ()
    requested = {*options.input_tensors, *options.output_tensors, *kept_float}
    for graph in model.subgraphs:
        ends = {*main.inputs, *main.outputs} if graph is main else set()
        # Results come before weights, so that a layer gets the name without a number.
        results = [index for operator in graph.operators for index in operator.outputs]
        for index in dict.fromkeys([*results, *range(len(graph.tensors))]):
            name = graph.tensors[index].name.decode()
            if ";" in name and index not in ends:
                short = _unique(short_layer_name(name), index, taken)
                if not any(other.startswith(name.removesuffix(":0")) for other in requested):
                    graph.tensors[index].name = short


def unused_name(model: Any, name: str) -> bytes:
    """Returns a name like `name` that no tensor of the model has."""
    taken = {tensor.name.decode() for graph in model.subgraphs for tensor in graph.tensors}
    return _unique(name, 1, taken)


def _unique(name: str, index: int, taken: set[str]) -> bytes:
    while not name or name in taken:
        name += f"_{index}"
    taken.add(name)
    return name.encode()

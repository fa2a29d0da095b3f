"""Float models for the quantization tests, and a helper that quantizes one without compiling."""

from itertools import pairwise

import numpy as np
import onnx
from onnx.helper import make_node as node
from support.graphs import noise
from support.small_models import model_of, random_weights

from glowbridge.core.progress import silent
from glowbridge.options import parse_model_options
from glowbridge.pipeline.model_loader import load_and_normalize
from glowbridge.pipeline.quantization import QuantizationJob


def quantizing(model, **flags):
    options = parse_model_options(**flags)
    made = QuantizationJob(
        load_and_normalize(model, None, options, silent), options.quantize, silent
    )
    onnx.checker.check_model(made.result.proto, full_check=True)
    return made


def samples_for(model, count=40, seed=0):
    shapes = {
        v.name: [d.dim_value for d in v.type.tensor_type.shape.dim] for v in model.graph.input
    }
    return {
        name: noise(count, *shape, seed=seed + at)
        for at, (name, shape) in enumerate(shapes.items())
    }


def decibels(actual, expected):
    actual, expected = np.float64(actual), np.float64(expected)
    return 10 * np.log10(np.square(expected).sum() / np.square(actual - expected).sum())


def perceptron(widths=(12, 16, 16, 5), batch=1, change=lambda weights: None):
    """Layers `fc0`, `fc1` and so on, each a MatMul and an Add, with a Relu between them."""
    shapes, nodes, x = {}, [], "x"
    for at, shape in enumerate(pairwise(widths)):
        shapes |= {f"w{at}": shape, f"b{at}": shape[1:]}
        nodes += [
            node("MatMul", [x, f"w{at}"], [f"product{at}"], f"fc{at}"),
            node("Add", [f"product{at}", f"b{at}"], [f"sum{at}"], f"bias{at}"),
            node("Relu", [f"sum{at}"], [x := f"active{at}"], f"relu{at}"),
        ]
    nodes[-2].output[0] = "y"
    weights = random_weights(0.3, **shapes)
    change(weights)
    return model_of(nodes[:-1], {"x": [batch, widths[0]]}, {"y": [batch, widths[-1]]}, weights)

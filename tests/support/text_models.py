"""Small text models with seeded weights, and plain decoders to compare with."""

import json

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

import glowbridge

WIDTH = 12


def _model(nodes, inputs, outputs, weights, seed):
    random = np.random.default_rng(seed)
    constants = [
        numpy_helper.from_array(
            random.normal(size=value).astype(np.float32) if isinstance(value, tuple) else value,
            name,
        )
        for name, value in weights.items()
    ]
    ends = [[helper.make_tensor_value_info(*end) for end in side] for side in (inputs, outputs)]
    graph = helper.make_graph(nodes, "graph", *ends, constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def language_model(size, *, batch_first=True, softmax=False, last_only=False, seed=0):
    """An embedding, a GRU and a head, over any number of tokens."""
    node = helper.make_node
    order = [1, 0, 2] if batch_first else [0, 1, 2]
    nodes = [
        node("Gather", ["table", "tokens"], ["embedded"]),
        node("Transpose", ["embedded"], ["x"], perm=order),
        node("GRU", ["x", "w", "r"], ["y", "h"], hidden_size=WIDTH),
        node("Identity", ["h"], ["z"]) if last_only else node("Squeeze", ["y", "one"], ["z"]),
        node("Transpose", ["z"], ["hidden"], perm=order),
        node("MatMul", ["hidden", "head"], ["raw"]),
        node("Softmax" if softmax else "Identity", ["raw"], ["scores"]),
    ]
    weights = {
        "table": (size, WIDTH),
        "w": (1, 3 * WIDTH, WIDTH),
        "r": (1, 3 * WIDTH, WIDTH),
        "head": (WIDTH, size),
        "one": np.array([1]),
    }
    tokens = ("tokens", TensorProto.INT64, ["batch", "time"] if batch_first else ["time", "batch"])
    return _model(nodes, [tokens], [("scores", TensorProto.FLOAT, [None] * 3)], weights, seed)


def with_float_tokens(model, size, *, one_hot):
    """The same language model for one token, given as Keras gives it or as a one-hot row."""
    graph, node = model.graph, helper.make_node
    shape = [1, 1, size] if one_hot else [1, 1]
    graph.input[0].CopyFrom(helper.make_tensor_value_info("given", TensorProto.FLOAT, shape))
    if one_hot:
        graph.node[0].CopyFrom(node("MatMul", ["given", "table"], ["embedded"]))
    else:
        graph.node.insert(0, node("Cast", ["given"], ["tokens"], to=TensorProto.INT64))
    return model


def masked_encoder(size, length):
    """Sums the embeddings of each token, its position and its type, where the mask is set."""
    node = helper.make_node
    nodes = [
        node("Gather", ["table", "input_ids"], ["words"]),
        node("Gather", ["types", "token_type_ids"], ["kinds"]),
        node("Sum", ["words", "kinds", "places"], ["x"]),
        node("Tanh", ["x"], ["each"]),
        node("Cast", ["attention_mask"], ["weights"], to=TensorProto.FLOAT),
        node("MatMul", ["weights", "each"], ["embedding"]),
    ]
    names = ("attention_mask", "input_ids", "token_type_ids")
    return _model(
        nodes,
        [(name, TensorProto.INT64, [1, length]) for name in names],
        [("embedding", TensorProto.FLOAT, [1, 1, WIDTH])],
        {"table": (size, WIDTH), "types": (2, WIDTH), "places": (length, WIDTH)},
        seed=0,
    )


def gru_step(size, *, head, seed):
    """One token through a GRU with its own state: an encoder, or with a head a decoder."""
    node = helper.make_node
    nodes = [
        node("Gather", ["table", "token"], ["x"]),
        node("GRU", ["x", "w", "r", "", "", "h"], ["", "h_out"], hidden_size=WIDTH),
    ]
    weights = {"table": (size, WIDTH), "w": (1, 3 * WIDTH, WIDTH), "r": (1, 3 * WIDTH, WIDTH)}
    outputs = [("h_out", TensorProto.FLOAT, [1, 1, WIDTH])]
    if head:
        nodes.append(node("MatMul", ["h_out", "head"], ["logits"]))
        weights["head"] = (WIDTH, size)
        outputs.append(("logits", TensorProto.FLOAT, [1, 1, size]))
    inputs = [("token", TensorProto.INT64, [1, 1]), ("h", TensorProto.FLOAT, [1, 1, WIDTH])]
    return _model(nodes, inputs, outputs, weights, seed)


def session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def next_logits(size, **variant):
    """A function from all the tokens so far to the next one's logits, in one long run."""
    run = session(language_model(size, **variant)).run
    return lambda tokens: run(None, {"tokens": np.array([tokens])})[0][0, -1]


def text_bundle(model, vocabulary, folder, **flags):
    """`vocabulary` is a list of tokens or a library tokenizer."""
    folder.mkdir(exist_ok=True)
    path = folder / "vocabulary.json"
    path.write_text(json.dumps(vocabulary) if isinstance(vocabulary, list) else vocabulary.to_str())
    flags = {"name": "net", "verify": False, **flags}
    return glowbridge.compile(model, output=folder / "bundle", tokenizer=path, **flags)


def greedy(logits_after, prompt, count, stop=None):
    new = []
    while len(new) < count and (token := int(logits_after(prompt + new).argmax())) != stop:
        new.append(token)
    return new


def beam_search(logits_after, prompt, count, stop, beams, penalty):
    """Follows every open sequence to its end, with no shortcut."""
    open_, closed = [(0.0, [])], []
    for length in range(1, count + 1):
        extensions = []
        for score, tokens in open_:
            logits = logits_after(prompt + tokens).astype(np.float64)
            chances = logits - np.logaddexp.reduce(logits)
            extensions += [(score + chance, [*tokens, t]) for t, chance in enumerate(chances)]
        open_ = []
        for score, tokens in sorted(extensions, key=lambda pair: -pair[0])[:beams]:
            if tokens[-1] == stop or length == count:
                closed.append((score / length**penalty, [t for t in tokens if t != stop]))
            else:
                open_.append((score, tokens))
    return max(closed, key=lambda pair: pair[0])[1]

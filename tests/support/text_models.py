"""Small text models with seeded weights, and plain decoders to compare with."""

import json

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper
from support.bundles import WARNINGS, program, shell
from support.graphs import noise, parse
from tokenizers import Tokenizer, models, pre_tokenizers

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


def assert_loader_has_no_warnings(bundle):
    shell(program("g++"), "-std=c++17", *WARNINGS, "-fsyntax-only", "net.text.cpp", cwd=bundle.path)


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


WORDS = ["<pad>", "<unk>", "good", "bad", "film", "not", "very", "long"]
LENGTH = 6


def word_ids(text):
    return np.array([[WORDS.index(word) for word in text.split()]])


def attention_classifier(inputs, bias, *, length="n", embed="x = Identity(words)", **weights):
    """One head over a text of WORDS, which gives its result for the first token.

    `inputs` follow the tokens, and `bias` makes what is added to the scores, in ONNX's syntax.
    """
    declared = ", ".join([f"int64[1,{length}] ids", *inputs]).replace("[1,n]", f"[1,{length}]")
    text = f"""g ({declared}) => (float[1,5] y) {{
      words = Gather(table, ids)
      {embed}
      {bias}
      keys = Transpose<perm=[0,2,1]>(x)
      scores = MatMul(x, keys)
      biased = Add(scores, bias)
      weights = Softmax(biased)
      mixed = MatMul(weights, x)
      y = Gather<axis=1>(mixed, index0)
    }}"""
    constants = {"zero": 0, "one": 1, "low": -1e9}
    return parse(
        text,
        table=noise(len(WORDS), 5),
        index0=np.int64(0),
        index1=np.int64(1),
        **{name: np.float32(value) for name, value in constants.items()},
        **weights,
    )


def recurrent_classifier(ending, shape, direction="forward"):
    """A GRU over a text of WORDS. `ending` makes `y` from its outputs `each` and its state `h`."""
    sides = 2 if direction == "bidirectional" else 1
    text = f"""g (int64[1,n] ids) => (float[{shape}] y) {{
      words = Gather(table, ids)
      x = Transpose<perm=[1,0,2]>(words)
      each, h = GRU<hidden_size=5, direction="{direction}">(x, w, r)
      {ending}
    }}"""
    weights = {"w": noise(sides, 15, 5), "r": noise(sides, 15, 5, seed=1)}
    return parse(text, table=noise(len(WORDS), 5), **weights)


def word_tokenizer():
    """WORDS as a tokenizer.json, to which a test adds padding or truncation."""
    library = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    library.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return library

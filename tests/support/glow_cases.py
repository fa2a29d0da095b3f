"""Small graphs for the Glow back end. Each line computes one output, so one run covers many."""

import re

import numpy as np
import onnx
from support.graphs import noise, parse

_LITERAL = re.compile(r"\$(i|f|w|n)\[([^\]]*)\]")


def graph(inputs, lines, opset=21):
    """A model whose outputs are the values that start with `y`, or the lines that name none.

    `$i[1,2]` is an int64 constant, `$n[1]` an int32 one, `$f[.5]` a float one and `$w[2,3]` seeded
    weights of that shape. A trailing `;` makes a scalar.
    """
    weights = {}

    def hoist(found):
        kind, items = found[1], [float(item) for item in found[2].rstrip(";").split(",") if item]
        content = np.array(items, {"i": np.int64, "n": np.int32}.get(kind, np.float32))
        if kind == "w":
            content = noise(*map(int, items), seed=len(weights))
        weights[f"c{len(weights)}"] = content.reshape(()) if found[2].endswith(";") else content
        return f"c{len(weights) - 1}"

    named = [
        line
        if re.match(r"[\w, ]+ = ", line)
        else f"y{index}_{re.match('[A-Za-z]+', line)[0]} = {line}"
        for index, line in enumerate(line.strip() for line in lines.strip().splitlines())
    ]
    body = _LITERAL.sub(hoist, "\n".join(named))
    model = parse(f"g ({inputs}) => () {{ {body} }}", opset, **weights)
    for node in model.graph.node:
        model.graph.output.extend(onnx.ValueInfoProto(name=n) for n in node.output if n[0] == "y")
    return onnx.shape_inference.infer_shapes(model, strict_mode=True)


def feeds_for(model, seed=0, scale=1):
    """Noise for floats and bools, and -3 to 2 for integers, which index every table here."""
    feeds = {}
    for index, value in enumerate(model.graph.input):
        tensor, rng = value.type.tensor_type, np.random.default_rng([seed, index])
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        shape = [dim.dim_value for dim in tensor.shape.dim]
        drawn = rng.normal(0, scale, shape) if dtype.kind == "f" else rng.integers(-3, 3, shape)
        feeds[value.name] = np.asarray(drawn < 0 if dtype.kind == "b" else drawn, dtype)
    return feeds


_UNARY = """Abs Ceil Celu Cos Elu Erf Floor Gelu HardSigmoid HardSwish LeakyRelu Mish Neg Relu Round
Selu Sigmoid Sign Sin Softplus Softsign Tanh ThresholdedRelu Shrink"""
_BINARY = "Add Sub Mul Max Min Equal Less Greater LessOrEqual GreaterOrEqual"
_REDUCTIONS = "L1 L2 Max Min Mean Prod Sum SumSquare"


def _each(names, pattern):
    return "".join(f"{pattern.replace('@', name)}\n" for name in names.split())


CASES = {
    "activations": (
        "float[3,37] x",
        _each(_UNARY, "@(x)")
        + """Gelu<approximate="tanh">(x)
        Clip(x, $f[-.5;], $f[1;])
        Clip(x, , $f[1;])
        Mod<fmod=1>(x, $f[-1;])
        Clip(x, $f[1;], $f[-1;])
        PRelu(x, $w[37])
        Pow(x, $f[3;])
        Pow(x, $i[2;])
        magnitude = Abs(x)
        Pow(magnitude, $f[.3;])
        Sqrt(magnitude)
        Log(magnitude)
        Reciprocal(x)
        scaled = Mul(x, $f[4;])
        whole = Floor(scaled)
        halves = Div(whole, $f[2;])
        Round(halves)""",
    ),
    "broadcasting": (
        "float[2,1,4] a, float[3,1] b, float s",
        _each(_BINARY + " Div", "@(a, b)")
        + """Sum(a, b, s)
        Mean(a, b, s)
        Max(a, b, s)
        Sub(s, s)
        Tanh(s)
        Clip(a, s)
        Div($f[1;], a)
        less = Less(a, b)
        Where(less, s, b)
        Where(less, a, $f[-inf;])""",
    ),
    "integers": (
        "int64[2,3,4] a, int64[3,1] b, int32[5] c, float[5] x",
        _each(_BINARY, "@(a, b)")
        + _each("Abs Neg Sign", "@(a)")
        + _each("Sum Max Min Prod", "Reduce@(a, $i[1])")
        + """twice = Add(b, b)
        odd = Add(twice, $i[1;])
        Div(a, odd)
        Mod(a, odd)
        Mod<fmod=1>(a, odd)
        Div(a, $i[2;])
        Clip(a, $i[-1;], $i[1;])
        Transpose<perm=[2,0,1]>(a)
        Relu(c)
        ArgMin<select_last_index=1>(c)
        CumSum(c, $i[0;])
        Pad(a, $i[0,1,0,0,0,2], $i[7;])
        Cast<to=1>(a)
        Cast<to=9>(a)
        Cast<to=7>(c)
        Cast<to=7>(x)
        Cast<to=9>(x)
        less = Less(a, b)
        Cast<to=7>(less)
        Where(less, a, b)""",
    ),
    "booleans": (
        "bool[2,3] p, bool[3] q",
        _each("And Or Xor Equal", "@(p, q)")
        + """Not(p)
        Transpose(p)
        Concat<axis=-1>(p, p)
        Slice(p, $i[1], $i[3], $i[1])
        Gather<axis=1>(p, $i[2,0])
        Expand(q, $i[2,2,3])
        ReduceMax(p, $i[0])
        Cast<to=1>(p)
        Cast<to=6>(p)
        Cast<to=7>(p)""",
    ),
    "reductions": (
        "float[2,3,4,5] x",
        _each(_REDUCTIONS, "Reduce@<keepdims=0>(x, $i[-1,1])")
        + _each("0 1 -1", "Softmax<axis=@>(x)\nLogSoftmax<axis=@>(x)\nArgMax<axis=@>(x)")
        + """ReduceMean<keepdims=0>(x)
        ReduceLogSumExp(x, $i[2,3])
        ReduceSum<noop_with_empty_axes=1>(x)
        ArgMin<axis=-2, keepdims=0, select_last_index=1>(x)
        CumSum<exclusive=1, reverse=1>(x, $i[-1;])
        GlobalMaxPool(x)
        GlobalAveragePool(x)""",
    ),
    "normalizations": (
        "float[2,3,4,5] x",
        """LayerNormalization(x, $w[5], $w[5])
        y, y_mean, y_inverse = LayerNormalization<axis=-2>(x, $w[4,5])
        InstanceNormalization(x, $w[3], $w[3])
        BatchNormalization(x, $w[3], $w[3], $w[3], $f[1,2,.5])
        GroupNormalization<num_groups=3>(x, $w[3], $w[3])
        LRN<size=3, alpha=0.5>(x)""",
    ),
    "movement": (
        "float[2,4,6,4] x, float s",
        _each("reflect edge wrap", 'Pad<mode="@">(x, $i[0,0,2,1,0,0,0,3])')
        + """Pad(x, $i[1,-1,0,2], s, $i[-1,1])
        Slice(x, $i[-1,1], $i[-100,100], $i[-2,1], $i[-2,2])
        Slice(x, $i[-100], $i[-200], $i[1], $i[-1])
        y0, y1, y2 = Split<axis=-2>(x, $i[1,3,2])
        Concat<axis=-3>(y0, y0)
        Squeeze(y0, $i[-2])
        Flatten<axis=-1>(x)
        Tile(x, $i[2,1,1,3])
        Expand(s, $i[2,3])
        DepthToSpace<blocksize=2>(x)
        DepthToSpace<blocksize=2, mode="CRD">(x)
        SpaceToDepth<blocksize=2>(x)
        Trilu<upper=0>(x, $i[-1;])
        nothing = Slice(x, $i[1], $i[1], $i[1])
        Concat<axis=1>(nothing, x)""",
    ),
    "high rank": (
        "float[2,1,2,3,1,2,2,2] x, float[3,2,1,2,2] b",
        """Add(x, b)
        Clip(x, $f[0;], $f[1;])
        Transpose(x)
        Concat<axis=3>(x, x)
        Slice(x, $i[1], $i[3], $i[3])
        Tile(x, $i[1,2,1,2,1,1,1,1])
        ReduceSum(x, $i[0,3,7])
        Softmax<axis=3>(x)""",
    ),
    "indexing": (
        "float[3,4,5] x, int64[2,2] i, int32[3,2,5] j, int64 k, float[2,5] u",
        """Gather(x, i)
        Gather<axis=-1>(x, k)
        Gather<axis=1>(x, $i[-1,0,2])
        Gather<axis=1>(x, $i[-1;])
        Gather($w[3,7], i)
        Gather(j, i)
        GatherElements<axis=1>(x, j)
        GatherND(x, i)
        OneHot<axis=1>(i, $i[3;], $f[.5,2])
        where = Reshape($i[0,1,-1,2], $i[2,2])
        ScatterND(x, where, u)""",
    ),
    "products": (
        "float[2,1,3,4] a, float[5,4,2] b, float[4] v, float[3,4] m",
        """MatMul(a, b)
        MatMul(a, $w[4,6])
        MatMul(v, b)
        MatMul(m, b)
        MatMul(a, v)
        MatMul(v, v)
        Gemm<transB=1, alpha=0.5, beta=2.0>(m, $w[5,4], $w[3,1])
        Gemm<transA=1>(m, m)""",
    ),
    "convolutions": (
        "float[2,4,7,8] x, float[1,4,9] line, float[2,4,2,2] w, float[2] b",
        _each("SAME_UPPER SAME_LOWER VALID", 'Conv<auto_pad="@", strides=[2,3]>(x, $w[3,4,2,4])')
        + _each(
            "SAME_UPPER SAME_LOWER", 'ConvTranspose<auto_pad="@", strides=[2,2]>(x, $w[4,2,3,3])'
        )
        + """Conv<pads=[0,1,2,3], dilations=[2,1], group=2>(x, $w[6,2,3,2], $w[6])
        Conv<pads=[2,0,0,1], strides=[1,2]>(x, $w[64,4,3,2], $w[64])
        Conv<pads=[3,3,3,3], group=4>(x, $w[8,1,2,2])
        Conv<pads=[1,2,1,2], dilations=[2,3], group=4>(x, $w[4,1,3,3])
        Conv(x, w, b)
        Conv<pads=[2,1], strides=[2], dilations=[2]>(line, $w[3,4,3], $w[3])
        ConvTranspose<strides=[2,3], pads=[1,0,0,2], output_padding=[1,2]>(x, $w[4,3,3,2], $w[3])
        ConvTranspose<group=2, dilations=[2,1]>(x, $w[4,3,2,3])
        ConvTranspose<strides=[2,2], output_shape=[14,16]>(x, $w[4,1,3,3])
        ConvTranspose<strides=[2], pads=[1,1]>(line, $w[4,2,4], $w[2])""",
    ),
    "pooling": (
        "float[2,3,7,8] x, float[1,2,9] line, float[1,2,4,5,4] cube",
        _each(
            "MaxPool< AveragePool< AveragePool<count_include_pad=1,",
            """@kernel_shape=[3,2], pads=[2,0,1,1]>(x)
            @kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(x)
            @kernel_shape=[2,3], strides=[2,3], auto_pad="SAME_LOWER">(x)
            @kernel_shape=[2,2], dilations=[2,3], pads=[1,0,0,1]>(x)
            @kernel_shape=[2], strides=[2], ceil_mode=1>(line)
            @kernel_shape=[2,2,3], strides=[2,1,1], pads=[0,1,1,1,0,1]>(cube)""",
        )
        + """LpPool<kernel_shape=[2,2], p=3>(x)
        GlobalAveragePool(line)""",
    ),
    "resizing": (
        "float[1,2,4,5] x",
        _each("nearest linear cubic", 'Resize<mode="@">(x, , $f[1,1,2,.7])')
        + """Resize<mode="linear", coordinate_transformation_mode="asymmetric">(x, , , $i[1,2,7,3])
        Resize<nearest_mode="ceil", axes=[3]>(x, , , $i[8])""",
    ),
    "masked attention": (
        "float[4,3] x, bool[4,1] visible",
        """masked = Where(visible, x, $f[-inf;])
        weights = Softmax(masked)
        undefined = IsNaN(weights)
        Where(undefined, $f[0;], weights)""",
    ),
    "patterns that Glow's optimizer gets wrong": (
        "float[2,2,6,3] x, float[2,5,4] z",
        """column = MatMul(x, $w[3,1])
        squashed = Sigmoid(column)
        Concat<axis=1>(column, squashed)
        gate = MatMul(z, $w[4,6])
        opening = Sigmoid(gate)
        Mul(gate, opening)
        features = Conv(x, $w[4,2,2,2], $w[4])
        Add(features, $w[1,4,5,2])
        negative = Clip(x, $f[-1;], $f[-.5;])
        Relu(negative)
        Clip(negative, $f[0;], $f[1;])
        positive = Relu(z)
        Clip(positive, $f[-1;], $f[0;])""",
    ),
    "recurrence": (
        "float[3,2,4] x",
        """y0, y1 = LSTM<hidden_size=5, direction="bidirectional">(x, $w[2,20,4], $w[2,20,5])
        y2 = GRU<hidden_size=5, linear_before_reset=1>(x, $w[1,15,4], $w[1,15,5], $w[1,30])""",
    ),
}

"""Writes small TensorFlow Lite files operator by operator, including those no converter makes."""

import numpy as np
import tensorflow as tf
from tensorflow.lite.python import schema_py_generated as schema
from tensorflow.lite.tools import flatbuffer_utils


class LiteFile:
    """Tensors are known by their indices. An array as an operand becomes a constant."""

    def __init__(self):
        self.model, self.graph = schema.ModelT(), schema.SubGraphT()
        self.model.version, self.model.subgraphs = 3, [self.graph]
        self.model.buffers, self.model.operatorCodes = [schema.BufferT()], []
        self.graph.tensors, self.graph.operators = [], []
        self.graph.inputs, self.graph.outputs = [], []

    def tensor(self, name, shape, dtype="float32", **fields):
        tensor = _filled(schema.TensorT(), name=name, shape=list(shape), **fields)
        tensor.type = getattr(schema.TensorType, str(dtype).upper())
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def input(self, name, shape, dtype="float32", **fields):
        self.graph.inputs.append(self.tensor(name, shape, dtype, **fields))
        return self.graph.inputs[-1]

    def constant(self, array, **fields):
        self.model.buffers.append(_filled(schema.BufferT(), data=array.ravel().view(np.uint8)))
        return self.tensor(
            "", array.shape, array.dtype, buffer=len(self.model.buffers) - 1, **fields
        )

    def add(self, kind, operands, shape, options=None, name=None, dtype="float32", **fields):
        """Adds an operator whose result is an output. `options` names the class of `fields`."""
        code = getattr(schema.BuiltinOperator, kind, schema.BuiltinOperator.CUSTOM)
        entry = _filled(schema.OperatorCodeT(), builtinCode=code, customCode=kind)
        entry.deprecatedBuiltinCode = min(code, 127)
        operator = _filled(schema.OperatorT(), opcodeIndex=len(self.model.operatorCodes))
        operator.inputs = [self.constant(x) if isinstance(x, np.ndarray) else x for x in operands]
        operator.outputs = [self.tensor(name or f"{kind}_{operator.opcodeIndex}", shape, dtype)]
        if options:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options}Options")
            operator.builtinOptions = getattr(schema, f"{options}OptionsT")()
        _filled(operator.builtinOptions or operator, **fields)
        self.model.operatorCodes.append(entry)
        self.graph.operators.append(operator)
        self.graph.outputs += operator.outputs
        return operator.outputs[0]

    def save(self, path):
        path.write_bytes(flatbuffer_utils.convert_object_to_bytearray(self.model))
        return path


def _filled(item, **fields):
    assert fields.keys() <= vars(item).keys()
    vars(item).update(fields)
    return item


def quantization(scales, axis=0):
    zeros = [0] * len(scales)
    params = schema.QuantizationParametersT()
    return _filled(params, scale=scales, zeroPoint=zeros, quantizedDimension=axis)


def interpret(path, calls):
    """Runs the untouched file in one interpreter, which keeps its variables from call to call."""
    kernels = tf.lite.experimental.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = tf.lite.Interpreter(str(path), experimental_op_resolver_type=kernels)
    interpreter.allocate_tensors()
    for feeds in calls:
        for tensor in interpreter.get_input_details():
            interpreter.set_tensor(tensor["index"], feeds[tensor["name"]])
        interpreter.invoke()
        outputs = interpreter.get_output_details()
        yield {tensor["name"]: interpreter.get_tensor(tensor["index"]) for tensor in outputs}

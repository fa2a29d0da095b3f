"""Converts TensorFlow Lite models and frozen graphs to ONNX, with tf2onnx.

`reader.py` starts `worker.py` as a subprocess, and only that process imports TensorFlow.
`operators/` converts the TensorFlow Lite operators that tf2onnx lacks or gets wrong.
"""

"""Reads TensorFlow's files. Only the worker process imports TensorFlow."""

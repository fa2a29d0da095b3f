"""Exports the operators for which PyTorch's exporters change a result or drop an error."""

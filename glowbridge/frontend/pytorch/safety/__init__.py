"""Keeps a PyTorch file from running code when it is opened, unless `--trust-pickle` is given."""

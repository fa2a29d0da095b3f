"""Verifies a stream against the model as written, which sees a whole signal."""

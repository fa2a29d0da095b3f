"""Symbolic shape inference, which the graph builder uses wherever a run-time length is involved."""

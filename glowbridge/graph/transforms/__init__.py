"""Rewrites of a graph that more than one stage needs."""

"""Passes that leave less to compute and keep the results."""

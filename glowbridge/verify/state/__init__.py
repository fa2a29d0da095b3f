"""Checks of a stateful bundle over many steps."""

"""Finds what a module keeps from one call to the next, and turns it into inputs and outputs.

`analysis.py` is the entry point. It calls the module a few times and compares snapshots of it, so
state needs no declaration and is never guessed from a name.
"""

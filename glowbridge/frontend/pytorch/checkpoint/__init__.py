"""Loads the weights in a checkpoint into the module that `--module` builds.

`state_dicts.py` finds the candidates in the file, and `selection.py` chooses one and loads it.
"""

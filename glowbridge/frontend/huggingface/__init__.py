"""Reads Hugging Face models. `tasks.py` picks the module that exports a folder's model.

No architecture has code of its own here, and no code from a folder runs.
"""

"""Turns a chat model's Jinja template into tables, so that a bundle needs no interpreter.

`template.py` finds and runs the template, `probing.py` learns the tables from what it renders, and
`tables.py` defines them.
"""

"""Checks the bundle's files that C and C++ programs use but that calls from Python don't touch.

Each module has a function that describes the first difference that it finds, or returns None.
"""

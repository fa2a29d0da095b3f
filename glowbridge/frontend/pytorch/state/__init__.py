"""Finds what a module keeps from one call to the next, and turns it into inputs and outputs."""

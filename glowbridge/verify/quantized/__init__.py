"""Verifies a model that quantizes its activations, layer by layer.

One rounding that goes the other way changes everything after it, so no tolerance on the outputs can
tell a right bundle from a wrong one. Instead, the bundle's integers are injected into the reference
wherever the model quantizes, so that each layer is compared on the same input. Start at
`layerwise.py`.
"""

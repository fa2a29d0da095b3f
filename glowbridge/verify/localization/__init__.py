"""Fault localization: finds the compiler stage and the layer that cause a failed check."""

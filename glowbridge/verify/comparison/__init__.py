"""Decides whether a bundle's outputs match the reference's, allowing for rounding error."""

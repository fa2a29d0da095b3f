"""Passes that find what a model carries from one step to the next."""

"""Reads PyTorch modules and files. Everything in here imports torch."""

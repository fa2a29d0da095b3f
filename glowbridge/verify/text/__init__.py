"""Checks of a text bundle: its tokenizer, its text functions and its text generation."""

"""Converts an encoder-decoder, such as T5 or Whisper, to one graph with two entry points."""

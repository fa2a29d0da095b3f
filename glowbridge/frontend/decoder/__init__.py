"""Hugging Face causal language models, as one decoding step over a cache of fixed capacity."""

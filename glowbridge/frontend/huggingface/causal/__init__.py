"""Converts a Hugging Face causal language model to one decoding step with a fixed-size KV cache."""

"""Back ends turn a Network into a Compiled object, weights and memory layout."""

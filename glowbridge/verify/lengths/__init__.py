"""The checks of a bundle that has run-time lengths."""

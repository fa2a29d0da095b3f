"""`glowbridge model-compiler`: a Glow-compatible command line for the built-in back end."""

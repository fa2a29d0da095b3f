"""The data behind `glowbridge.targets`."""

"""The bottom layer, which every package may use: errors, progress, strings, arrays and the host."""

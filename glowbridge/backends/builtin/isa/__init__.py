"""Describes each instruction set's integer kernels, for both the passes and the scheduler."""

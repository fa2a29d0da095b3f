"""Loads the weights in a checkpoint into the module that `--module` builds."""

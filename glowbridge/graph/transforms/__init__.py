"""Graph transformations that more than one stage uses."""

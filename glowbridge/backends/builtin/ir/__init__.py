"""The IR that every stage shares: primitives on strided views, and then kernel calls."""

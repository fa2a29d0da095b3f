"""The commands that examine a model or a bundle without writing one: `bench` and `inspect`."""

"""The commands that look at a model or a bundle, and compile nothing for the user."""

"""The references: ways to run the user's model, whose results a bundle must match."""

"""The passes that find a model's state, which a bundle carries from one step to the next."""

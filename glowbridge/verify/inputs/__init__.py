"""Generates the seeded test inputs on which a bundle is compared with its reference."""

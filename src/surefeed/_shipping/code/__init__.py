"""The user's modules, classes and functions, as values."""

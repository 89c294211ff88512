"""Look into the user's objects and code without running any of it."""

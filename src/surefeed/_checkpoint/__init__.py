"""A loader's position, and the dict that it is saved as."""

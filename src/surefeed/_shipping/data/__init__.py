"""Arrays, files, handles and instances."""

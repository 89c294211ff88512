"""install() and the command line."""

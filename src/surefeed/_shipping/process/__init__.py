"""The settings of the process and of its libraries."""

"""The other side: the clean server and the loop of a worker."""

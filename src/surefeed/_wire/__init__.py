"""What both ways share: shared memory, tensor encoding, class references, exceptions."""

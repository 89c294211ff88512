"""Workers on this machine, as the training process sees them."""

"""What the way out and the way back share: tensor encoding, class references, exceptions."""

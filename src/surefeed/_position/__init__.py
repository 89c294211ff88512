"""Which samples each batch of an epoch holds."""

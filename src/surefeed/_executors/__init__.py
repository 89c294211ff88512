"""Who makes an epoch's batches: this process, local workers or Ray's. See `protocol`."""

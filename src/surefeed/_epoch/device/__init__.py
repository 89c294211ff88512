"""The last step of a batch: pinning it, or copying it to a device."""

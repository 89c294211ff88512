"""The way back of a batch: channel, messages, slabs."""

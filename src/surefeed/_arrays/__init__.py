"""Chunked arrays: a plain dataset and a plain sampler, which need no particular loader."""

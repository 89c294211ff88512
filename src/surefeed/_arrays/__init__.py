"""Chunked arrays: `ArrayDataset`, `ChunkSampler` and their cache."""

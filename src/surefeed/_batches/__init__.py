"""From samples to a batch: fetch, seed, collate. The same code runs with and without workers."""

"""The fast path: replace a dataset's code, which runs once for each sample, by an equal plan that runs once a batch.

`entry.FastPath` is the one way in. The parts, in the order in which they work:

- `tracer` runs a copy of `__getitem__` on the stand-ins of `symbols`.
- `recorder` makes a node of the `graph` for each call that is known to have no side effect.
- `rules` lists those calls. One with a batching rule (`arithmetic`, `indexing`, `collation`, `pictures`) works on a
  whole column of samples, and any other runs for each sample.
- `run` computes the graph for one batch, and `guards` notices beforehand if the dataset has changed.

What knows an outside library stands under `_integrations`.
"""

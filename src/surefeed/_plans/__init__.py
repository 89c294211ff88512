"""The fast path: replace a dataset's code, which runs once for each sample, by an equal plan that runs once a batch.

`entry.FastPath` is the one way in. The parts, in the order in which they work:

- `tracer` runs a copy of `__getitem__` (`rewriting`) on stand-ins (`symbols`, `values`).
- `recorder` makes a node of the `graph` for each call that the `table` knows to have no side effect.
- `rules` fills that table. A call with a batching rule (`arithmetic`, `casts`, `gather`, `shapes`, `collation`,
  `pictures`, `concat`) works on `columns`, and any other runs for each sample.
- `run` computes the graph for one batch, and `guards` notices beforehand if the dataset has changed.
- `fused` speeds up the known runs of transforms in a dataset that has no plan.

What knows an outside library stands in that library's file under `_integrations`.
"""

"""The fast path: replace a dataset's code, which runs once for each sample, by an equal plan that runs once a batch.

`entry.FastPath` is the one way in. The parts, in the order in which they work:

- `tracer` runs a copy of `__getitem__` on stand-ins (`symbols`), and gives up at anything that it does not know.
- `values`, `functions`, `casts`, `concat` and `pictures` turn each operation that it meets into a node of a `plan`.
- `guards` notes all that the trace has read, so that a change to the dataset is noticed before the next batch.
- `fused` speeds up the known runs of transforms in a dataset that has no plan.

What knows an outside library stands in that library's file under `_integrations`.
"""

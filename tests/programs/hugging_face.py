"""Map-style and streaming datasets with a tokenizer that has run, under spawn and with no guard; and their resume."""

import itertools
import multiprocessing
import warnings

import datasets
import tokenizers
import torch
import transformers
from support import flat

import surefeed

multiprocessing.set_start_method("spawn")
words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(48)}, "w0"))
tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
assert tokenizer(["w1", "w2"])["input_ids"] == [[1], [2]]
table = datasets.Dataset.from_dict({"text": [f"w{i}" for i in range(48)]})
encode = lambda row: {"id": tokenizer(row["text"])["input_ids"][0]}
ids = lambda batches: flat(batch["id"] for batch in batches)

rows = table.with_transform(lambda batch: {"id": [ids[0] for ids in tokenizer(batch["text"])["input_ids"]]})
assert ids(surefeed.DataLoader(rows, batch_size=5, num_workers=2)) == list(range(48))
assert ids(surefeed.DataLoader(table.map(encode).with_format("torch"), batch_size=5, num_workers=2)) == list(range(48))

stream = table.to_iterable_dataset(num_shards=4).map(encode)
shuffled = stream.shuffle(seed=0, buffer_size=6)


def epochs(kind, **options):
    loader = kind(shuffled, batch_size=4, num_workers=2, persistent_workers=True, **options)
    return [shuffled.set_epoch(epoch) or ids(loader) for epoch in range(3)]


found = epochs(surefeed.DataLoader)
assert found == epochs(torch.utils.data.DataLoader, multiprocessing_context="fork")
assert found[0] != found[1] and sorted(found[2]) == list(range(48))

for dataset, workers, stop in itertools.product((stream, shuffled), (0, 2), (1, 5, 12)):
    whole = ids(surefeed.DataLoader(dataset, batch_size=4, num_workers=workers))
    loader, resumed = (surefeed.DataLoader(dataset, batch_size=4, num_workers=workers) for _ in range(2))
    head = ids(itertools.islice(loader, stop))
    torch.save(loader.state_dict(), "state.pt")
    resumed.load_state_dict(torch.load("state.pt", weights_only=True))
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always", surefeed.LoaderWarning)
        assert head + ids(resumed) == whole == ids(resumed), (workers, stop)
    assert dataset is shuffled or not said
    assert dataset is stream or stop == 12 or "loaded again" in str(said[0].message)
print("ok")

"""What a plan takes beside rows: text, files, reductions, writes, frames, tables, tokenizers and collation."""

import collections
import json
import os
import pathlib
import random

import numpy as np
import pandas
import pytest
import torch
from exactness import SIZE, is_planned, plan_of
from torch.nn.utils.rnn import pad_sequence

import surefeed
from surefeed._plans.entry import Race

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning", "ignore::DeprecationWarning")
Record = collections.namedtuple("Record", "text score")
RARE = [np.nan, np.inf, -np.inf, 0.0, -0.0, 0.7, 1e38, -1e38, 1e-45, 2.0**24 + 1, 0.5, 255.5]


class Base:
    def __init__(self):
        rng = np.random.default_rng(0)
        self.x = rng.normal(size=(SIZE + 40, 6)) * 9
        self.x[300:500:3] = rng.choice(RARE, (67, 6))  # after the samples that a plan is checked by
        self.f, self.columns = self.x.astype("f4"), np.asfortranarray(self.x)
        self.t, self.n = torch.from_numpy(self.f), rng.integers(-99, 99, (SIZE, 6)).astype("i1")
        self.k, self.limit = torch.from_numpy(self.n).long(), torch.tensor(0.7, dtype=torch.float64)
        self.y, self.names = rng.integers(9, size=SIZE).tolist(), [f"{i % 7}_Name {i}.txt" for i in range(SIZE)]
        self.lists = [rng.integers(999, size=rng.integers(1, 9) * (i != 400)).tolist() for i in range(SIZE)]
        self.ids, self.root = {name: i for i, name in enumerate(self.names)}, pathlib.Path("/data")
        self.records = [Record(name, y / 3) for name, y in zip(self.names, self.y)]
        self.frame = pandas.DataFrame(self.f[:SIZE], columns=list("abcdef")).assign(y=self.y)
        self.texts = self.frame.assign(name=self.names).set_axis(np.arange(SIZE, dtype="i4")[::-1])
        self.mask = rng.random((SIZE, 600)) < 0.5
        self.wanted, self.hidden = ["c", "a", "y"], torch.randn(SIZE, 40, 500)

    def __len__(self):
        return SIZE

    def __getitem__(self, i):
        return self.x[i], self.y[i]

    @property
    def width(self):
        return len(self.wanted)

    def scaled(self, row, by=2):
        return row * by


def dataset(body):
    """Return a maker of datasets whose `__getitem__` has these lines, the last of which is its result."""
    *lines, result = body.split("; ")
    source = "\n        ".join(["class Own(Base):\n    def __getitem__(self, i):", *lines, f"return {result}"])
    home = {"Base": Base, "np": np, "torch": torch, "os": os, "json": json, "Path": pathlib.Path}
    exec(source, home)
    return home["Own"]


BODIES = {
    "f-strings": """f"{self.names[i]!r}-{i:04d}", f"{i}", f"{self.x[i, 0]:.{self.width}f}" + 'a'""",
    "templates": """ "%s/%03d" % (self.root, i), "{}.jpg".format(i), "a" + self.names[i]""",
    "paths": """str(self.root / f"{i}.png"), os.path.join("a", self.names[i]), Path(self.names[i]).stem""",
    "methods of text": """name = self.names[i]; int(name.split("_")[0]), name[:-4].lower(), "-".join(name.split())""",
    "lookups": """self.ids[self.names[i]], [4, 5][i % 2], {0: "a", 1: "b"}[i % 2], self.ids.get(str(i), -1)""",
    "records": "self.records[i].score, self.records[i][0], json.loads(str(self.y[i]))",
    "own code": "row, y = super().__getitem__(i); self.scaled(row[: self.width]), [row[k] + y for k in range(2)]",
    "constants": "self.x[i], self.x[0], torch.ones(3), np.arange(2) * 2, self.limit, 'text', 3",
    "try": "try: row = self.x[i + 41]; except IndexError: row = self.x[0]; row",
    "comparisons": "self.t[i, 0] >= self.limit, self.f[i, 0] >= 0.7, self.t[i] > self.limit, self.f[i] * self.x[i, 0]",
    "ufuncs": "np.log1p(self.x[i, 0]), np.exp(self.f[i]), np.abs(self.n[i]), self.t[i].exp(), self.f[i] ** 2",
    "windows": "x = self.x[i : i + 33]; torch.FloatTensor((x - x.mean(axis=0)) / (x.std(0) + 1e-5)), x.sum(), x.max(1)",
    "by column": "x = self.columns[i : i + 33]; x.mean(axis=0), x.sum(1), x.var(), np.mean(x[:, 0]), x.argmax(0)",
    "padding": "ids = self.lists[i][:5]; torch.tensor([1] + ids + [0] * (5 - len(ids))), np.pad(self.x[i], (1, 2))",
    "lists of lists": "a = self.lists[i]; torch.tensor([[len(a), i], [i, 2]]), np.array([self.x[i].tolist()] * 2)",
    "writes": "a = torch.tensor(self.x[i]); view, old = a[2:], a + 1; a[1:] += a[:1].clone(); a[a > 3] = 0; view, old",
    "buffers": "row = np.zeros(9); tail = row[4:]; ids = self.lists[i]; row[: len(ids)] = ids; row, tail * 2",
    "own lists": "ids = list(self.lists[i]); ids.append(7); ids[-1], len(ids)",
    "masks": "self.mask[i], self.mask[i][:9]",
    "parts": "self.hidden[i][0], self.hidden[i][3:5, :2], self.hidden[i].shape[0]",
    "rows": "row = self.frame.loc[i]; row[self.wanted].values.astype('f4'), row.y, row.drop('y').to_numpy()",
    "rows with text": "row = self.texts.loc[i]; row['name'], row['y'], row[['a', 'y']].values.astype('f8'), row.a",
    "filters": "found = self.texts[self.texts['y'] == self.y[i]]; len(found), found['name'].iloc[0]",
}


@pytest.mark.parametrize("name", BODIES)
def test_what_a_plan_takes(name):
    assert is_planned(dataset(BODIES[name]), shuffle=False) and is_planned(dataset(BODIES[name]), num_workers=1)


@pytest.mark.parametrize(
    "body",
    [
        "row = torch.from_numpy(self.f[i]); row[0] = 1; row, self.f[i - 1]",
        "row = self.t[i].float(); row.mul_(2); self.t[i - 1]",
        "np.add(self.x[i], 1, self.x[i]); self.x[i - 1]",
        "np.nan_to_num(self.x[i], copy=False); self.x[i - 1]",
        "torch.add(self.t[i], 1, out=self.t[i]); self.t[i - 1]",
        "self.lists[i].append(1); len(self.lists[i - 1])",
    ],
)
def test_a_write_to_the_dataset_means_no_plan(body):
    assert not is_planned(dataset(body), shuffle=False)


@pytest.mark.parametrize("convert", [np.array, lambda x: np.array([x, x]), lambda x: np.array([x[0], x[1]])])
@pytest.mark.parametrize(
    ("first", "later"),
    [
        ([1, 2.0], [1, 2]),
        ([True, 2], [True, False]),
        ([1, 2], [1, 2.5]),
        ([1, 2**63], [1, 2]),
        ([1, 2], [1, np.uint64(2)]),
    ],
)
def test_a_list_gets_the_dtype_of_its_own_values(first, later, convert):
    class Lists:
        rows = [first] * 64 + [later] * 960

        def __len__(self):
            return len(self.rows)

        def __getitem__(self, i):
            return convert(self.rows[i])

    plan_of(Lists, batch_size=64, shuffle=False)  # it compares each batch with torch's


@pytest.mark.timeout(30)
def test_no_handler_keeps_a_trace_going():
    body = "while True:;     try: return self.x[i] + np.random.rand();     except: continue; None"
    assert "at <string>:4, it calls rand" in plan_of(dataset(body))


SOURCES = "self.x[i] self.f[i] self.t[i] self.n[i] self.k[i] self.y[i] self.f[i,0] self.t[i,1] self.n[i,2] self.k[i,3] "
SOURCES += "self.x[i:i+9] self.f[i:i+20] self.columns[i:i+17] self.t[i:i+3] self.lists[i] self.frame.iloc[i].values i"
STEPS = """torch.tensor(%s) torch.as_tensor(%s,dtype=torch.float32) np.array(%s) np.float32(%s) int(%s) float(%s) %s.T
%s.float() %s.long() %s.astype('f4') %s.astype('u1') %s[0] %s[...,::2] %s.reshape(-1) %s.item() %s.tolist() len(%s)
%s.sum() %s.sum(0) %s.mean(-1) %s.mean(0) %s.std(0) %s.var(axis=0,ddof=1) %s.max() %s.min(0) %s.argmax() %s.any()
np.log1p(%s) np.exp(%s) np.sqrt(%s) np.tanh(%s) abs(%s) (-%s) (%s**2) (%s>=0.7) (%s*0.1) (3-%s) (2/%s) (%s/3) (%s//2)
(%s+300) (%s*2**40) np.clip(%s,-1,2) %s.clamp(1,5) %s.floor() %s.round() (%s+?) (?*%s) (%s/?) (%s<?) (%s==?)
(%s>self.limit) np.concatenate([%s,?]) torch.stack([%s,?]) torch.tensor([%s,?]) np.maximum(%s,?) f'{%s}'"""


@pytest.mark.parametrize("seed", range(int(os.environ.get("GENERATED_BODIES", 8))))
def test_generated_bodies(seed):
    chance, planned, base = random.Random(seed), 0, Base()
    for _ in range(15):
        expression = chance.choice(SOURCES.split())
        for _ in range(chance.randrange(1, 12)):
            longer = chance.choice(STEPS.split()).replace("?", chance.choice(SOURCES.split())) % expression
            try:
                eval(longer, {"np": np, "torch": torch, "self": base, "i": 1})
            except Exception:
                continue
            expression = longer
        write = chance.choice(["", "", "", "a = a * 1; b = a; a += a; "])
        kind = dataset(f"a = {expression}; b = i; {write}a, b")
        own = kind.__new__(kind)
        vars(own).update(vars(base))
        collate_fn = chance.choice([None, None, list, lambda batch: tuple(zip(*batch))])
        planned += is_planned(lambda own=own: own, shuffle=False, collate_fn=collate_fn)
    assert planned >= 8


def padded(batch):
    ids, labels = zip(*batch)
    return (
        pad_sequence(ids, batch_first=True, padding_value=-1),
        torch.tensor([len(x) for x in ids]),
        torch.tensor(labels),
    )


def by_hand(batch):
    longest = max(len(ids) for ids, _ in batch)
    return torch.stack([torch.nn.functional.pad(ids, (0, longest - len(ids))) for ids, _ in batch])


def sorting(batch):
    batch.sort(key=lambda sample: len(sample[0]))
    for ids, _ in batch:
        ids += 1
    return pad_sequence([ids for ids, _ in batch])


def in_part(batch):
    return pad_sequence([ids for ids, _ in batch[:3]]), len(batch)


def wrapping(batch):
    return {"labels": torch.utils.data.default_collate([(label, 1) for _, label in batch])[0] * 2}


@pytest.mark.parametrize("collate_fn", [padded, by_hand, sorting, in_part, wrapping])
@pytest.mark.parametrize("workers", [0, 1])
def test_collation(collate_fn, workers):
    make = dataset("torch.tensor(self.lists[i], dtype=torch.long), self.y[i]")
    options = {"collate_fn": collate_fn, "num_workers": workers, "batch_size": 60}
    assert is_planned(make, **options)
    if collate_fn is padded:
        assert "Batched: tensor, pad_sequence" in plan_of(make, **options)


@pytest.mark.parametrize(
    "body",
    [
        "torch.from_numpy(self.f[i]), self.y[i]",
        "self.x[i] + np.random.rand(), i",
        "self.hidden[i] * np.random.rand(), i",
    ],
)
def test_a_batch_can_grow_in_place(body):
    for batch in surefeed.DataLoader(dataset(body)(), 64):
        assert [len(part.resize_(1 << 21)) for part in batch] == [1 << 21] * 2


def test_files(tmp_path):
    for number in range(9):
        np.save(tmp_path / f"{number}.npy", np.arange(9 + number, dtype="f4"))
    assert is_planned(dataset(f"""a = np.load(f"{tmp_path}/{{self.y[i]}}.npy"); a -= a.mean(); a[:9], a.shape[0]"""))


def test_large_samples_get_a_plan_only_if_it_has_a_step_to_batch():
    assert "none of their steps can be batched" in plan_of(dataset("self.hidden[i] * 2, i % 3"))
    assert is_planned(dataset("self.hidden[i] * 2, self.t[i] * 2"))


def test_windows_of_a_memory_map_are_batched(tmp_path):
    np.arange(SIZE + 9, dtype="u2").tofile(tmp_path / "tokens")
    make = dataset("ids = torch.from_numpy(self.tokens[i : i + self.width + 1].astype(np.int64)); ids[:-1], ids[1:]")
    make.tokens = np.memmap(tmp_path / "tokens", "u2", "r")
    assert plan_of(make).endswith("Batched: rows, astype, from_numpy, indexing")


def test_a_plan_that_loses_its_race_is_dropped():
    def outcome(planned, ordinary):
        race, turns = Race(ordinary), 0
        while race.is_open:
            turns += race.wants_ordinary
            race.note(ordinary if race.wants_ordinary else planned, was_planned=not race.wants_ordinary)
        return race.is_lost, turns

    assert [outcome(1, 5), outcome(1, 1), outcome(2, 1)] == [(False, 0), (False, 3), (True, 3)]


@pytest.fixture(scope="module")
def tokenizer():
    tokenizers, transformers = pytest.importorskip("tokenizers"), pytest.importorskip("transformers")
    words = {word: number for number, word in enumerate(["[PAD]", "[UNK]", "[SEP]", *"0123456789"])}
    model = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "[UNK]"))
    model.pre_tokenizer = tokenizers.pre_tokenizers.Digits(individual_digits=True)
    model.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 2), ("[SEP]", 2))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=model, pad_token="[PAD]")


@pytest.mark.parametrize(
    ("call", "result"),
    [
        ("(text, max_length=6, padding='max_length', truncation=True, return_tensors='pt')", "e['input_ids'][0]"),
        ("(text, text[i % 30 :], return_token_type_ids=True)", "{k: torch.tensor(v) for k, v in e.items()}"),
        ("(text, padding=True, return_tensors='np')", "{'input_ids': e.input_ids[0]}"),
        (".encode(text)", "{'input_ids': e, 'attention_mask': [1] * len(e), 'label': i}"),
    ],
)
def test_a_fast_tokenizer(tokenizer, call, result):
    make = dataset(f"text = self.names[i]; e = self.tokenizer{call}; {result}")
    make.tokenizer = tokenizer
    collator = pytest.importorskip("transformers").DataCollatorWithPadding(tokenizer) if "{" in result else None
    assert is_planned(make, collate_fn=collator)


@pytest.mark.parametrize("form", [None, "torch", "numpy"])
@pytest.mark.parametrize("collator", [None, "default_data_collator", "DataCollatorWithPadding"])
def test_hugging_face_tables(tokenizer, form, collator):
    datasets, transformers, base = pytest.importorskip("datasets"), pytest.importorskip("transformers"), Base()
    is_padded = collator == "DataCollatorWithPadding"
    ids = base.lists if is_padded else base.n.tolist()
    fields = {"input_ids": ids, "attention_mask": [[1] * len(row) for row in ids], "label": base.y}
    fields |= {} if collator else {"text": base.names, "score": [*base.x[: SIZE - 1, 0], None], "odd": base.n[:, 0] > 0}
    whole = datasets.Dataset.from_dict(fields)
    parts = [datasets.Dataset.from_dict(whole[start : start + 100], whole.features) for start in range(0, 500, 100)]
    table = datasets.concatenate_datasets([*parts, whole.select(range(400, SIZE))]).shuffle(0).with_format(form)
    collate_fn = collator and getattr(transformers, collator)
    summary = plan_of(
        lambda: table, collate_fn=collate_fn(tokenizer, pad_to_multiple_of=4) if is_padded else collate_fn
    )
    assert "Arrow table" in summary

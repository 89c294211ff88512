import collections
import random
import types
from unittest import mock

import numpy as np
import pandas
import pytest
import torch
from exactness import SIZE, is_planned, plan_of
from PIL import Image
from support import flat
from torch.utils import data

import surefeed

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning", "ignore::DeprecationWarning")


def own(expression, body=""):
    """Return a maker of datasets whose `__getitem__` gives this expression."""
    home = {"np": np, "torch": torch, "random": random, "Image": Image, "CALLS": []}
    exec(f"def get(self, i):\n    {body or 'pass'}\n    return {expression}", home)

    class Own:
        __getitem__ = home["get"]

        def __init__(self):
            rng = np.random.default_rng(0)
            self.x, self.y = rng.normal(size=(SIZE, 6)) * 9, rng.integers(9, size=SIZE)
            self.cube = rng.integers(256, size=(SIZE, 2, 3, 4), dtype="u1")
            self.t, self.long = torch.randn(SIZE, 3, 4), torch.arange(SIZE + 9)
            self.tokens, self.mean, self.scale, self.calls = np.arange(SIZE + 9, dtype="u2"), self.x.mean(0), 2, 0
            self.labels, self.names = self.y.tolist(), [f"name {i}" for i in range(SIZE)]
            self.pairs, self.mixed = list(zip(self.names, self.labels)), [*range(SIZE - 1), 0.5]
            self.encodings = collections.UserDict(ids=self.cube[:, 0, 0].tolist(), mask=self.x.tolist())
            self.frame = pandas.DataFrame(self.x, columns=list("abcdef"))
            self.table = self.frame.assign(label=self.y, name=self.names).set_axis(range(SIZE)[::-1])
            self.numbers = self.frame.assign(label=self.y + 2**55)
            self.config = types.SimpleNamespace(width=4)

        def __len__(self):
            return SIZE

    return Own


PLANNED = [
    "torch.tensor(self.x[i], dtype=torch.float32), torch.tensor(self.y[i]).long()",
    "self.x[i], self.y[i], self.labels[i], self.names[i], i, 7, 0.5, True, 'text'",
    "{k: torch.tensor(v[i]) for k, v in self.encodings.items()}",
    "(self.x[i] - self.mean) / self.scale, -self.t[i] * 0.1, i % 7, i // 3, i / 3, (self.t[i] > 0).float()",
    "torch.from_numpy(self.tokens[i : i + self.config.width].astype(np.int64)), self.long[i + 1 : i + 5]",
    "self.x.T[:, i], self.x[i, 1:3], self.x[i][::2], self.cube[i, 0, :, 1], self.x[i - 1], self.t[i].T",
    "self.cube[i].transpose(2, 0, 1), self.t[i].view(-1).unsqueeze(0), np.expand_dims(self.x[i], 0)",
    "torch.from_numpy(self.cube[i]).permute(2, 0, 1).float() / 255, self.t[i].half(), self.t[i].bfloat16()",
    "torch.FloatTensor(self.x[i]), torch.LongTensor([self.labels[i]]), float(self.x[i, 0]), self.long[i].item()",
    "torch.from_numpy(np.array(Image.fromarray(self.cube[i, 0])))[None].float().div(255).sub(0.1).mul(self.t[i])",
    "self.pairs[i], [self.t[i], {'again': self.t[i]}]",
    "self.frame.iloc[i].values[:-1], self.frame.iloc[i]['f'], self.frame.iloc[i, 2], self.frame['a'][i]",
    "self.table.iloc[i][['a', 'b']].values.astype(np.float32), self.table.iloc[i].label, self.table.loc[i, 'name']",
    "self.numbers.iloc[i]['label'], self.numbers.iloc[i, 6], self.numbers.iloc[i, :3].values, self.frame.values[i]",
]
UNPLANNED = [
    ("self.x[i] if self.y[i] > 3 else -self.x[i]", ""),
    ("self.x[i] + np.random.rand(), torch.rand(2), random.random()", ""),
    ("self.x[i], self.calls", "self.calls += 1"),
    ("self.x[i], len(CALLS)", "CALLS.append(i)"),
    ("self.x[0], row", "row = self.x[i]; row *= 2"),
    ("self.x[i], (self.labels[i] > 3) is True", ""),
    ("self.x[i], label", "try: label = [1][i]\n    except BaseException: label = -1"),
    ("self.x[i], torch.Tensor(self.labels[i] * 0)", ""),
]
IN_PART = [
    "self.mixed[i], self.x[i]",
    "self.x[i + 1]",
    "self.tokens[i : i + 12].astype('i8')",
    "self.x[i], 1 // (i - 300)",
    "self.x[i], 1 / (self.labels[i] - 3)",
    "self.x[i], torch.tensor(i, dtype=torch.uint8)",
    "self.x[i], i * 2**55",
]


@pytest.mark.parametrize("expression", PLANNED)
@pytest.mark.parametrize("workers", [0, 2])
def test_what_is_planned(expression, workers):
    assert is_planned(own(expression), num_workers=workers)


@pytest.mark.parametrize(("expression", "body"), UNPLANNED)
def test_what_only_looks_plannable(expression, body):
    loader = surefeed.DataLoader(own(expression, body)(), 65)
    list(loader)
    assert "own code runs, because" in loader.stats().plan
    if "CALLS" not in body:  # that list outlives a dataset
        assert not is_planned(own(expression, body))


@pytest.mark.parametrize("expression", IN_PART)
def test_a_sample_that_the_plan_cannot_take_goes_the_ordinary_way(expression):
    plan_of(own(expression), shuffle=False)


SOURCES = "self.x[i] self.y[i] self.t[i] self.cube[i] self.labels[i] self.long[i] self.tokens[i:i+4] i self.x[i,0]"
STEPS = """torch.tensor(%s) torch.as_tensor(%s,dtype=torch.float32) torch.tensor(%s,dtype=torch.long) np.array(%s)
np.asarray(%s,np.float16) np.float32(%s) int(%s) float(%s) %s.float() %s.long() %s.byte() %s.astype('i2') %s.bool()
%s.astype(np.float32) %s.T %s.reshape(-1) %s[None] %s[...,1:] %s[0] %s.squeeze() %s.numpy() (%s*0.1) (3-%s) (%s/7)
(%s*3) (%s>2) (%s+self.mean) (%s*self.y[i]) (%s*np.float32(0.3)) (%s/self.t[i,0,0]) (%s%%5) %s.double() %s.item()
torch.from_numpy(%s)"""


@pytest.mark.parametrize("seed", range(10))
def test_generated_samples(seed):
    chance, planned, example = random.Random(seed), 0, own("0")()
    for _ in range(25):
        expression = chance.choice(SOURCES.split())
        for _ in range(chance.randrange(1, 9)):
            longer = chance.choice(STEPS.split()) % expression
            try:
                eval(longer, {"np": np, "torch": torch, "self": example, "i": 1})
            except Exception:
                continue
            expression = longer
        planned += is_planned(own(f"{expression}, self.y[i]"))
    assert planned >= 5


def rows(size=SIZE):
    return data.TensorDataset(torch.randn(size, 5), torch.arange(size))


STOCK = {
    "tensors": rows,
    "tensor": lambda: torch.randn(SIZE, 2, 3, 4, 5).permute(0, 4, 1, 2, 3),
    "array": lambda: np.arange(SIZE * 3.0).reshape(3, SIZE).T,
    "split": lambda: data.random_split(rows(2 * SIZE), [0.5, 0.5])[0],
    "indices": lambda: data.Subset(data.Subset(rows(), torch.randperm(SIZE)), np.arange(SIZE)[::-1]),
    "concat": lambda: data.Subset(rows(300) + rows(9) + data.Subset(rows(), range(300)), range(9, 600)),
    "stack": lambda: data.StackDataset(a=rows(), b=np.arange(SIZE)),
    "records": lambda: [{"x": torch.randn(3), "y": i} for i in range(SIZE)],
}


@pytest.mark.parametrize("name", STOCK)
@pytest.mark.parametrize("workers", [0, 2])
def test_stock_datasets(name, workers):
    assert is_planned(STOCK[name], num_workers=workers)


def test_fresh_workers_plan_too():
    loader = surefeed.DataLoader(torch.arange(40), 8, num_workers=1, multiprocessing_context="spawn")
    assert flat(loader) == list(range(40)) and loader.stats().plan.startswith("a plan")


CHANGES = {
    "assigned": lambda dataset: setattr(dataset, "scale", 5),
    "replaced": lambda dataset: setattr(dataset, "x", dataset.x[:, :2] + 1),
    "in place": lambda dataset: dataset.x.fill(3) or dataset.labels.reverse(),
    "frame": lambda dataset: dataset.frame.insert(0, "new", 1),
    "patched": lambda dataset: setattr(type(dataset), "__getitem__", lambda self, i: -i),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_shows_in_the_next_batch(name):
    def make():
        return own("self.x[i] * self.scale, self.labels[i], self.frame.iloc[i].values")()

    plan_of(make, between=lambda dataset, step: step == 3 and CHANGES[name](dataset))


def test_a_patched_function_is_called():
    with mock.patch("torch.from_numpy", lambda array: torch.tensor(array) + 1):
        loader = surefeed.DataLoader(own("torch.from_numpy(self.y[i : i + 1])")(), 65, sampler=[0] * SIZE)
        list(loader)
    assert "own code runs" in loader.stats().plan


def test_a_batch_shares_no_memory():
    dataset = own("row, row, row[:]", "row = self.t[i]")()
    before, loader = dataset.t.clone(), surefeed.DataLoader(dataset, 130)
    for first, *others in loader:
        first.zero_()
        assert all(other.any() for other in others)
    assert torch.equal(dataset.t, before) and loader.stats().plan.startswith("a plan")


def test_skips_and_seed_are_as_without_it():
    def batches(**options):
        loader = surefeed.DataLoader(own("self.x[i + 1]")(), 65, True, seed=1, max_skipped_samples=1, **options)
        return flat(loader), loader.stats().skipped, loader.stats().plan[:6]

    assert batches() == (*batches(optimize=False)[:2], "a plan") and batches(optimize=False)[2] == ""


def test_the_line_that_stops_a_plan_is_named():
    assert "at <string>:3, it branches on" in plan_of(own("self.x[i] if self.y[i] else self.x[0]"))

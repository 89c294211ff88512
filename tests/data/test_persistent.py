"""Persistent workers persist, keep what they have cached, and see what the training process has changed."""

import os
import signal

import numpy as np
import pytest
import torch
from support import Calling, flat

import surefeed


def workers_of(batch):
    return np.full(len(batch), os.getpid())


def chunked(folder):
    pytest.importorskip("zarr", "3").create_array(folder, data=np.arange(400), chunks=(10,))
    rows = surefeed.ArrayDataset(folder, cache_bytes=800)
    return rows, {"sampler": surefeed.ChunkSampler(rows)}


def sharded(_):
    return surefeed.ShardStream([30, 40, 50], range, shuffle_buffer=8), {}


def cached(_):
    return Calling(surefeed.cached(abs, max_bytes=1 << 20), 40), {}


@pytest.mark.parametrize("make", [chunked, sharded, cached])
def test_workers_go_on(make, tmp_path, context):
    dataset, options = make(tmp_path)
    options |= {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": context}
    with surefeed.DataLoader(dataset, 4, collate_fn=workers_of, **options) as loader:
        first, *later = (set(flat(loader)) for _ in range(3))
    assert len(first) == 2 and later == [first, first]


def test_workers_go_on_after_the_program_has_read_a_sample(tmp_path, context):
    """Zarr's codecs note things on their first use."""
    dataset, options = chunked(tmp_path)
    options |= {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": context}
    with surefeed.DataLoader(dataset, 4, collate_fn=workers_of, **options) as loader:
        first = set(flat(loader))
        assert dataset[7] == 7
        assert set(flat(loader)) == first


class Record:
    def __init__(self, label):
        self.label = label


class Large:
    scale = 1

    def __init__(self):
        self.raw, self.records, self.cache = np.zeros((8, 8 << 20), np.uint8), [*map(Record, range(20_000))], {}
        self.labels = np.arange(8)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        is_new = index not in self.cache
        self.cache[index] = True
        value = self.scale * (self.labels[index] + self.records[12_345].label + int(self.raw[5, 4_000_001]))
        return value - index, is_new


def test_a_large_dataset_keeps_its_caches_and_gets_each_change(context):
    dataset = Large()
    with surefeed.DataLoader(
        dataset, 4, num_workers=2, persistent_workers=True, multiprocessing_context=context
    ) as loader:

        def epoch():
            values, news = zip(*loader)
            return flat(values)[0], sum(flat(news))

        epoch()
        dataset[0]
        assert epoch() == (12_345, 0)
        dataset.labels += 1
        dataset.records[12_345].label = 10
        assert epoch() == (11, 0)
        dataset.scale = 2
        assert epoch() == (22, 0)
        dataset.cache = {}
        assert epoch() == (22, 8)
        dataset.raw[5, 4_000_001] = 1  # too large to send, so new workers take over
        assert epoch()[0] == 24


def test_a_change_to_a_frame_is_seen_although_the_workers_have_read_it():
    frame = pytest.importorskip("pandas").DataFrame({"label": np.arange(4), "name": list("abcd")})
    with surefeed.DataLoader(
        Calling(lambda at: frame.loc[at, "label"], 4), num_workers=1, persistent_workers=True
    ) as loader:
        assert flat(loader) == [0, 1, 2, 3]
        frame.loc[2, "label"] = 7
        assert flat(loader) == [0, 1, 7, 3]


class Scale:
    factor = 1

    def __call__(self, value):
        return value * self.factor


class SlottedScale:
    __slots__ = ("factor",)

    def __call__(self, value):
        return value * getattr(self, "factor", 1)


def scaling_function():
    def scale(value):
        return value * scale.factor

    scale.factor = 1
    return scale


@pytest.mark.parametrize("make", [Scale, SlottedScale, scaling_function])
def test_an_objects_first_attribute_or_a_functions_changed_one_reaches_the_workers(make, context):
    scale = make()
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": context}
    with surefeed.DataLoader(Calling(scale, 3), **options) as loader:
        assert flat(loader) == [0, 1, 2]
        scale.factor = 5
        assert flat(loader) == [0, 5, 10]


def test_an_object_that_two_attributes_hold_stays_one():
    class Scaled:
        def __init__(self):
            self.scale = Scale()
            self.steps = [self.scale]

        def __len__(self):
            return 3

        def __getitem__(self, value):
            for step in self.steps:
                value = step(value)
            return value

    dataset = Scaled()
    with surefeed.DataLoader(dataset, num_workers=1, persistent_workers=True) as loader:
        assert flat(loader) == [0, 1, 2]
        dataset.steps.append(abs)
        assert flat(loader) == [0, 1, 2]
        dataset.scale.factor = 5
        assert flat(loader) == [0, 5, 10]


def test_a_change_to_a_mask_reaches_the_workers():
    values = np.ma.array([1, 2, 3], mask=[False] * 3)
    dataset = Calling(lambda index: values.filled(0)[index], 3)
    with surefeed.DataLoader(dataset, num_workers=1, persistent_workers=True) as loader:
        assert flat(loader) == [1, 2, 3]
        values[1] = np.ma.masked
        assert flat(loader) == [1, 0, 3]


def test_the_settings_of_the_process_reach_the_workers_but_for_their_own(context, monkeypatch):
    def settings(_):
        return os.getenv("LEVEL"), os.getenv("OWN"), torch.get_default_dtype(), os.getpid()

    monkeypatch.setenv("LEVEL", "1")
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": context}
    options |= {"collate_fn": list, "worker_init_fn": lambda _: os.environ.update(OWN="worker")}
    with surefeed.DataLoader(Calling(settings, 1), **options) as loader:
        ((first,),) = loader
        monkeypatch.setenv("LEVEL", "2")
        monkeypatch.setenv("OWN", "trainer")
        torch.set_default_dtype(torch.float64)
        try:
            assert list(loader) == [[("2", "worker", torch.float64, first[-1])]]
        finally:
            torch.set_default_dtype(torch.float32)
        monkeypatch.delenv("LEVEL")
        later = (None, "worker", torch.float32)
        assert list(loader) == [[(*later, first[-1])]]
        os.kill(first[-1], signal.SIGKILL)
        with pytest.warns(surefeed.LoaderWarning, match="replaced"):
            ((of_successor,),) = loader
        assert of_successor[:-1] == later


def test_a_change_behind_one_of_two_keys_that_look_alike_reaches_the_workers():
    scales = {object(): Scale(), object(): Scale()}
    first, second = scales.values()
    first.factor = second.factor = 1
    dataset = Calling(lambda index: list(scales.values())[index](1), 2)
    with surefeed.DataLoader(dataset, num_workers=1, persistent_workers=True) as loader:
        assert flat(loader) == [1, 1]
        first.factor = 5
        assert flat(loader) == [5, 1]

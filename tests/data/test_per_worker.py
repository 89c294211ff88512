import os
import pickle
import sqlite3
import threading

import pytest
from support import Calling, flat

import surefeed
from surefeed import PerWorker


class Handle(list):
    def __init__(self, items, *, label):
        super().__init__(items)
        self.label, self.owner = label, (os.getpid(), threading.get_ident())

    def __call__(self, index):
        return self.owner == (os.getpid(), threading.get_ident())

    def __reduce__(self):
        raise TypeError("a handle can't be pickled")


def test_it_stands_in_for_the_handle():
    handle = PerWorker(Handle, [4, 5], label="a")
    for each in (handle, pickle.loads(pickle.dumps(handle))):
        assert (each.label, each[1], len(each), list(each), 4 in each, each(0)) == ("a", 5, 2, [4, 5], True, True)
    assert type(handle.get()) is Handle and handle.get() is handle.get() and PerWorker(dict, a=1).get("a") == 1
    with pytest.raises(AttributeError, match="one worker's handle only"):
        handle.label = "b"
    with pytest.raises(TypeError, match="needs what opens the handle"):
        PerWorker("video.mp4")


@pytest.mark.parametrize("concurrency", [1, 4])
def test_each_process_and_thread_opens_its_own(Loader, concurrency):
    handle, base = PerWorker(Handle, [], label=""), PerWorker(sqlite3.connect, ":memory:")
    dataset = Calling(lambda i: handle(i) and base.execute("select ?", [i]).fetchone()[0], 40)
    assert dataset[3] == 3
    assert flat(Loader(dataset, num_workers=2, concurrency=concurrency)) == list(range(40))
    base.close()


def test_the_advice_for_a_connection_names_the_function_that_opens_one():
    connection = pytest.importorskip("psycopg2.extensions").connection
    dataset = Calling(int)
    dataset.database = connection.__new__(connection)  # the real class, with no server behind it
    with pytest.warns(surefeed.FallbackWarning, match=r"dataset\.database to surefeed\.PerWorker\(psycopg2\.connect, "):
        assert flat(surefeed.DataLoader(dataset, num_workers=1, multiprocessing_context="spawn")) == [*range(8)]

import contextlib
import copyreg
import gzip
import io
import mmap
import multiprocessing
import os
import queue
import sqlite3
import tarfile
import tempfile
import threading
import zipfile

import numpy as np
import pytest
import torch
from support import Calling, flat, fresh_loader

import surefeed
from surefeed import FallbackWarning


def each_worker(function):
    return list(fresh_loader(Calling(lambda _: function(), 2), None, collate_fn=lambda x: x, num_workers=2))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "shift_jis"])
def test_a_half_read_text_file(tmp_path, encoding):
    (tmp_path / "a").write_text("一\r\n二\r\n三\r\n", encoding, newline="")
    with open(tmp_path / "a", encoding=encoding, newline="") as file:
        file.readline()
        assert each_worker(file.readline) == ["二\r\n"] * 2 == [file.readline()] * 2


def test_a_text_file_after_next(tmp_path):
    (tmp_path / "a").write_text("".join(f"{i}\n" for i in range(5000)))
    with open(tmp_path / "a") as file, pytest.warns(FallbackWarning, match="use readline"):
        next(file)
        assert each_worker(lambda: sum(map(int, file))) == [sum(range(5000))] * 2


def test_the_same_file_though_its_path_now_leads_elsewhere(tmp_path):
    (tmp_path / "a").write_bytes(b"old")
    with open(tmp_path / "a", "rb") as file, tempfile.TemporaryFile() as nameless:
        (tmp_path / "b").write_bytes(b"new")
        os.replace(tmp_path / "b", tmp_path / "a")
        nameless.write(b"abc"), nameless.seek(1)
        assert each_worker(lambda: file.read() + nameless.read()) == [b"oldbc"] * 2


def test_a_raw_descriptor_is_refused_under_any_name(tmp_path):
    (tmp_path / "a").write_bytes(b"abc")
    with open(tmp_path / "a", "rb") as file, pytest.warns(FallbackWarning, match=r"\['it'\] is a raw file descriptor"):
        assert flat(fresh_loader(Holder(file.fileno(), lambda it: os.pread(it, 1, 1)[0]), num_workers=1)) == [98, 98]


def test_a_log_file_gets_every_line_once(tmp_path):
    with open(tmp_path / "log", "w") as log:
        log.write("start\n")
        list(fresh_loader(Calling(lambda i: log.write(f"{i}\n"), 4), num_workers=2))
        log.write("end\n")
    assert sorted((tmp_path / "log").read_text().split()) == ["0", "1", "2", "3", "end", "start"]


def test_archives(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x", "zip")
    with tarfile.open(tmp_path / "a.tgz", "w:gz") as archive:
        info = tarfile.TarInfo("x")
        info.size = 3
        archive.addfile(info, io.BytesIO(b"tar"))
    (tmp_path / "a.gz").write_bytes(gzip.compress(b"-gz"))
    with (
        zipfile.ZipFile(tmp_path / "a.zip") as one,
        tarfile.open(tmp_path / "a.tgz") as two,
        gzip.open(tmp_path / "a.gz") as three,
    ):
        three.read(1)
        assert each_worker(lambda: one.read("x") + two.extractfile("x").read() + three.read()) == [b"ziptargz"] * 2


def test_an_open_npz(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", x=np.arange(3))
    with np.load(tmp_path / "a.npz") as archive:
        assert each_worker(lambda: (archive["x"] + archive.f.x).tolist()) == [[0, 2, 4]] * 2


def test_a_tensorstore_in_memory_is_loaded_where_it_lives():
    import tensorstore

    store = tensorstore.open({"driver": "zarr", "kvstore": "memory://"}, create=True, dtype="int32", shape=[1]).result()
    store[0] = 7
    with pytest.warns(FallbackWarning, match="lives in memory.*in the training process"):
        assert each_worker(lambda: int(store[0].read().result())) == [7, 7]


def test_databases(tmp_path):
    import duckdb
    import h5py
    import lmdb

    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["g/x"] = [1]
    with duckdb.connect(tmp_path / "a.duck") as duck:
        duck.sql("create table t as select 2")
    environment, lite = lmdb.open(str(tmp_path / "lmdb")), sqlite3.connect(tmp_path / "a.db")
    with environment.begin(write=True) as transaction:
        transaction.put(b"k", b"3")
    lite.executescript("create table t (n); insert into t values (4)")
    lite.row_factory = sqlite3.Row
    column, duck = h5py.File(tmp_path / "a.h5")["g/x"], duckdb.connect(tmp_path / "a.duck", read_only=True)

    def read():
        row = lite.execute("select n from t").fetchone()
        return column[0], duck.execute("from t").fetchone()[0], int(environment.begin().get(b"k")), row["n"]

    assert each_worker(read) == [(1, 2, 3, 4)] * 2
    reading = environment.begin()
    with pytest.warns(FallbackWarning, match="LMDB transaction"):
        assert each_worker(lambda: reading.get(b"k")) == [b"3"] * 2
    lite.close()


def test_maps_are_not_copied_and_keep_their_place(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(2_000_000).reshape(-1, 100))
    part, changed = np.load(tmp_path / "a.npy", mmap_mode="r")[5000::2, 3], np.load(tmp_path / "a.npy", mmap_mode="c")
    with open(tmp_path / "a.npy", "rb") as file:
        raw = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    loader = fresh_loader(Calling(lambda i: int(part[i]) + raw[0], 2), num_workers=1, persistent_workers=True)
    assert flat(loader) == [500_003 + 0x93, 500_203 + 0x93] and loader.stats().shared_memory_bytes < 1e6
    loader.close()
    changed[0, 0] = -1
    assert each_worker(lambda: int(changed[0, 0])) == [-1, -1]


def test_views_travel_once_and_stay_views():
    whole = torch.zeros(1000, 1000)
    rows, array = list(whole), whole.numpy()

    def change(index):
        rows[index][0] = 5
        return float(whole[index, 0] + array[index, 0])

    with fresh_loader(Calling(change, 2), num_workers=2, persistent_workers=True) as loader:
        assert flat(loader) == [10, 10] and loader.stats().shared_memory_bytes < 4.5e6 and not whole.any()


def test_what_is_shared_stays_shared(tmp_path):
    tensor, mapped = torch.zeros(4).share_memory_(), np.memmap(tmp_path / "a", "i8", "w+", shape=4)
    with multiprocessing.get_context("spawn").Manager() as manager:
        seen = manager.dict()

        def note(index):
            tensor[index] = mapped[index] = seen[index] = index + 1
            return index

        list(fresh_loader(Calling(note, 4), num_workers=2))
        assert tensor.tolist() == mapped.tolist() == sorted(seen.values()) == [1, 2, 3, 4]


class Holder(Calling):
    def __init__(self, thing, read):
        super().__init__(read, 2)
        self.parts = {"it": thing}

    def __getitem__(self, index):
        return self.function(self.parts["it"])


def _with_function(tmp_path):
    connection = sqlite3.connect(tmp_path / "a.db")
    connection.create_function("seven", 0, lambda: 7)
    return connection


def _filled_queue(_):
    waiting = queue.SimpleQueue()
    waiting.put(7), waiting.put(7)
    return waiting


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    ("make", "read", "method"),
    [
        (lambda _: (7 for _ in range(9)), next, "fork"),
        (lambda _: multiprocessing.get_context("fork").Value("i", 7), lambda value: value.value, "fork"),
        (lambda _: sqlite3.connect(":memory:"), lambda base: base.execute("select 7").fetchone()[0], "fork"),
        (_with_function, lambda base: base.execute("select seven()").fetchone()[0], "fork"),
        (_filled_queue, queue.SimpleQueue.get, "none"),
        (lambda _: threading.current_thread(), lambda _: 7, "none"),
    ],
)
def test_what_cannot_travel_gets_one_warning_with_its_path(tmp_path, make, read, method):
    loader = fresh_loader(Holder(make(tmp_path), read), num_workers=2)
    with pytest.warns(FallbackWarning, match=r"dataset\.parts\['it'\]") as said:
        assert flat(loader) == [7, 7]
        assert method == "none" or flat(loader) == [7, 7]
    assert len(said) == 1 and loader.stats().start_method == method, said[0].message


def test_the_fallback_can_be_forbidden_or_asked_for():
    dataset = Holder((7 for _ in range(9)), next)
    with pytest.raises(FallbackWarning):
        list(fresh_loader(dataset, num_workers=1))
    assert flat(fresh_loader(dataset, num_workers=1, multiprocessing_context="fork")) == [7, 7]


def test_a_copy_that_will_not_fit_takes_the_fallback(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "100000")  # this rank's share of memory is then tiny
    with pytest.warns(surefeed.FallbackWarning, match=r"a copy of dataset.parts\['it'\].*memory map"):
        assert flat(fresh_loader(Holder(np.full(5_000_000, 7), np.max), num_workers=1)) == [7, 7]


def test_many_small_objects_reach_each_worker():
    items = [(f"path/{i}", i) for i in range(150_000)]
    rows = list(fresh_loader(Calling(lambda i: (items[-1 - i][1], os.getpid()), 3), None, num_workers=3))
    assert [row[0] for row in rows] == [149_999, 149_998, 149_997] and len({row[1] for row in rows}) == 3


class ClosesItsFile:
    def __init__(self, path, other=None):
        self.path, self.file, self.other = path, open(path, "rb"), other

    def __getstate__(self):
        self.file.close()
        return {"path": self.path}

    def __setstate__(self, state):
        self.__init__(state["path"])


@pytest.mark.parametrize(("other", "expected"), [(None, b"bc"), ((i for i in "ab"), b"abc")])
def test_hooks_are_skipped_wholly_or_obeyed_wholly_and_the_original_is_unharmed(tmp_path, other, expected):
    (tmp_path / "a").write_bytes(b"abc")
    holder = ClosesItsFile(tmp_path / "a", other)
    with holder.file:
        holder.file.read(1)
        assert each_worker(lambda: holder.file.read()) == [expected] * 2 and holder.file.read() == b"bc"


def test_copyreg_teaches_a_handle(tmp_path):
    class Reader:
        def __init__(self, text):
            self.text, self.letters = text, (letter for letter in text)

    copyreg.pickle(Reader, lambda reader: (Reader, (reader.text,)))
    reader = Reader("ab")
    try:
        assert each_worker(lambda: next(reader.letters)) == ["a", "a"]
    finally:
        del copyreg.dispatch_table[Reader]


@pytest.mark.parametrize("mode", ["ro", "rw"])
def test_a_database_keeps_its_mode_and_a_file_its_locking(tmp_path, mode):
    import h5py

    with contextlib.closing(sqlite3.connect(tmp_path / "a.db")) as made:
        made.executescript("create table t (n); pragma user_version = 5")
    h5py.File(tmp_path / "a.h5", "w").close()

    def look():
        try:
            base.execute("insert into t values (1)")
        except sqlite3.OperationalError as error:
            return "readonly" in str(error), file.id.get_access_plist().get_file_locking()[0]
        return False, file.id.get_access_plist().get_file_locking()[0]

    base = sqlite3.connect(f"file:{tmp_path}/a.db?mode={mode}", uri=True, isolation_level=None)
    with contextlib.closing(base), h5py.File(tmp_path / "a.h5", locking=False) as file:
        assert each_worker(look) == [(mode == "ro", 0)] * 2 and base.execute("pragma user_version").fetchone() == (5,)

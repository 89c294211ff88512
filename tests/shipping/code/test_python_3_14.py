"""What Python 3.14 has added or moved."""

import sys

import pytest
from support import run

pytestmark = pytest.mark.skipif(sys.version_info < (3, 14), reason="needs Python 3.14")

PROGRAM = """
import abc, dataclasses, typing, warnings, torch, surefeed
from compression import zstd
from concurrent.futures import ThreadPoolExecutor
from support import flat, fresh_loader, in_worker
warnings.simplefilter("error", surefeed.LoaderWarning)
UNSHIPPABLE = (i for i in range(3))

class Base(abc.ABC):
    size: int
    later: Later
@dataclasses.dataclass
class Node:
    parent: Node | None = None
    missing: OnlyForTypeCheckers = None
class Rows(torch.utils.data.IterableDataset, Base):
    node: Node
    def __iter__(self) -> typing.Iterator[Unknown]:
        return iter([len(dataclasses.fields(Node(Node()))), Base.__annotations__["size"] is int])
class Later: ...
print(flat(fresh_loader(Rows(), num_workers=1)))

type Pair[T] = tuple[T, int]
type Tree = list[Tree] | int
marks = []
pool = ThreadPoolExecutor(1, initializer=lambda mark: marks.append(mark), initargs=(7,))
with zstd.open("a.zst", "wb") as file:
    file.write(b"-abc")
file = zstd.open("a.zst")
file.read(1)
print(*in_worker(lambda: (str(Pair.__value__), Tree.__name__, pool.submit(marks.copy).result(), file.read())))
"""


def test_annotations_aliases_pools_and_zstd(tmp_path):
    assert run("-c", PROGRAM, cwd=tmp_path) == ("[2, True]\ntuple[T, int] Tree [7] b'abc'\n", "")

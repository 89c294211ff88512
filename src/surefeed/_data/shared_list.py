"""SharedList: a list that workers read without each getting a copy."""

import array
import collections
import pickle
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from surefeed._base.errors import add_note
from surefeed._base.system import megabytes
from surefeed._data.shared_file import SharedFile
from surefeed._pickling.pickler import ValueCodec

T = TypeVar("T")
_BLOCK_BYTES = 1 << 24


class SharedList(Sequence[T]):
    """A read-only sequence of picklable items, kept once for all workers, forked or fresh.

    Reading a Python object changes its reference count, so a forked worker copies every page of
    records that it reads. Here the items are pickled into shared memory, and each read makes a new
    object, which the caller may change freely.

    Args:
        items: Any iterable. It is read once.
    """

    __surefeed_opaque__ = __surefeed_table__ = True

    def __init__(self, items: Iterable[T]) -> None:
        self._codec = ValueCodec()
        blocks, ends = collections.deque([bytearray()]), array.array("q", [0])
        for index, item in enumerate(items):
            try:
                data = self._codec.dumps(item)
            except Exception as error:  # passed on, with the item's place
                add_note(error, f"Raised while pickling item {index} for a SharedList.")
                raise
            if len(blocks[-1]) > _BLOCK_BYTES:
                blocks.append(bytearray())
            blocks[-1] += data
            ends.append(ends[-1] + len(data))
        blocks.appendleft(bytearray(ends))
        self._length = len(ends) - 1
        self._file, start = SharedFile("surefeed-list", sum(map(len, blocks)), is_cache=False), 0
        while blocks:  # one at a time, so that it is never all there twice
            block = blocks.popleft()
            if not self._file.write(start, [block]):
                raise MemoryError(f"There is no shared memory for a SharedList of {megabytes(ends[-1])}.")

            start += len(block)
        self._open()

    def _open(self) -> None:
        whole, split = self._file.bytes.data, 8 * (self._length + 1)
        self._ends, self._data = whole[:split].cast("q"), whole[split:]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_ends", "_data")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._open()

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        """An item, or a list of them for a slice."""
        try:
            at = range(self._length)[index]
        except IndexError:
            raise IndexError(f"index {index} is out of range for a SharedList of length {self._length}") from None
        except TypeError:
            raise TypeError(f"SharedList indices must be integers or slices, not {type(index).__name__}") from None
        if isinstance(at, range):
            return [self[each] for each in at]
        return pickle.loads(self._data[self._ends[at] : self._ends[at + 1]])

    def __repr__(self) -> str:
        return f"<SharedList of {self._length} items, {megabytes(len(self._data))}>"

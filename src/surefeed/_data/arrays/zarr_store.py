"""Remote files as a Zarr store in which only "not found" means that a chunk is absent."""

import contextlib
import importlib
from collections.abc import AsyncIterator, Iterator
from typing import Any

from surefeed._data.arrays.remote import RemoteFiles

_METADATA = ("zarr.json", ".zarray", ".zgroup", ".zattrs", ".zmetadata")


class _Absence:
    """Zarr asks for the metadata of every format, and a bucket may answer 403 for those that it lacks."""

    def __init__(self, files: RemoteFiles) -> None:
        self.files = files
        self.refusal: OSError | None = None

    @contextlib.contextmanager
    def taking_no_refusal(self) -> Iterator[None]:
        self.refusal = None
        yield
        if self.refusal:
            raise self.refusal

    def accept(self, key: str, error: OSError) -> None:
        """Raises the error, unless it says that the key is absent."""
        if isinstance(error, PermissionError) and key.rpartition("/")[2] in _METADATA:
            self.refusal = self.refusal or error
        elif not isinstance(error, FileNotFoundError):
            raise error


def _read_only(*_: Any) -> Any:
    raise PermissionError("ArrayDataset only reads")


def _zarr_2_store(files: RemoteFiles, absence: _Absence) -> Any:
    base: Any = importlib.import_module("zarr.storage").Store

    class RemoteStore(base):  # type: ignore[misc]
        __setitem__ = __delitem__ = _read_only

        def __getitem__(self, key: str) -> bytes:
            try:
                return files.read(key)
            except OSError as error:
                absence.accept(key, error)
                raise KeyError(key) from None

        def getitems(self, keys: list[str], **_: Any) -> dict[str, bytes]:
            """Zarr's own method asks whether each chunk is there before it reads it, which would download it twice."""
            return {key: data for key in keys if (data := self.get(key)) is not None}

        def __iter__(self) -> Iterator[str]:
            return iter(files.children())

        def __len__(self) -> int:
            return len(files.children())

    return RemoteStore()


def open_store(files: RemoteFiles) -> tuple[Any, _Absence]:
    """The store, and what knows of the refusals that it has met."""
    absence = _Absence(files)
    if importlib.import_module("zarr").__version__.startswith("2."):
        return _zarr_2_store(files, absence), absence
    base: Any = importlib.import_module("zarr.abc.store").Store

    class RemoteStore(base):  # type: ignore[misc]
        supports_writes = supports_deletes = supports_partial_writes = False
        supports_listing = True
        set = delete = set_partial_values = list = list_prefix = _read_only

        def __eq__(self, other: object) -> bool:
            return self is other

        def __repr__(self) -> str:
            return files.name

        async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
            start = getattr(byte_range, "start", getattr(byte_range, "offset", None))
            start = -byte_range.suffix if hasattr(byte_range, "suffix") else start
            try:
                return prototype.buffer.from_bytes(await files.read_async(key, start, getattr(byte_range, "end", None)))
            except OSError as error:
                absence.accept(key, error)
                return None

        async def get_partial_values(self, prototype: Any, key_ranges: Any) -> Any:
            return [await self.get(key, prototype, byte_range) for key, byte_range in key_ranges]

        async def exists(self, key: str) -> bool:
            prototype = importlib.import_module("zarr.core.buffer").default_buffer_prototype()
            return await self.get(key, prototype) is not None

        async def list_dir(self, prefix: str) -> AsyncIterator[str]:
            for name in files.children(prefix):
                yield name

    return RemoteStore(read_only=True), absence

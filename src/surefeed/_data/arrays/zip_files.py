"""The members of a local zip file, read as the files behind a URL are: a zipped Zarr, or a `.npz` file."""

import asyncio
import functools
import os
import struct
import zipfile


@functools.lru_cache(maxsize=32)
def _opened(path: str, _process: int, _stamp: int) -> zipfile.ZipFile:
    """By process, as a fork must not share its parent's place in the file."""
    try:
        return zipfile.ZipFile(path)
    except zipfile.BadZipFile as error:
        raise ValueError(f"{path} can't be read as a zip file: {error}") from None


class ZipFiles:
    __surefeed_opaque__ = True

    def __init__(self, path: str) -> None:
        self.name, self._stamp, self._root = path, os.stat(path).st_mtime_ns, ""
        tops = {name.partition("/")[:2] for name in self._file.namelist()}
        if len(tops) == 1 and (top := tops.pop())[1]:  # a folder was zipped, and not its contents
            self._root = "".join(top)

    @property
    def _file(self) -> zipfile.ZipFile:
        return _opened(self.name, os.getpid(), self._stamp)

    def _member(self, key: str) -> zipfile.ZipInfo:
        try:
            return self._file.getinfo(self._root + key)
        except KeyError:
            raise FileNotFoundError(f"{self.name} has no {key}") from None

    def is_compressed(self, key: str) -> bool:
        return self._member(key).compress_type != zipfile.ZIP_STORED

    def read(self, key: str = "", start: int | None = None, end: int | None = None) -> bytes:
        member = self._member(key)
        start, end, _ = slice(start, end).indices(member.file_size)
        if self.is_compressed(key):
            with self._file.open(member) as file:
                return file.read(end)[start:]
        with open(self.name, "rb") as raw:  # zipfile would read all that lies before the start
            raw.seek(member.header_offset + 26)
            raw.seek(sum(struct.unpack("<HH", raw.read(4))) + start, os.SEEK_CUR)
            return raw.read(max(0, end - start))

    async def read_async(self, key: str, start: int | None, end: int | None) -> bytes:
        return await asyncio.to_thread(self.read, key, start, end)

    def children(self, key: str = "") -> list[str]:
        folder = self._root + f"{key.strip('/')}/".lstrip("/")
        inside = (name[len(folder) :].partition("/")[0] for name in self._file.namelist() if name.startswith(folder))
        return [name for name in dict.fromkeys(inside) if name]

"""LMDB: an environment is reopened in fresh workers."""

import importlib
import os
from collections.abc import Iterable
from typing import Any

from surefeed._base import system
from surefeed._base.integrations import Handle, Integration
from surefeed._shipping.data.files import FileIdentity, existing_file
from surefeed._shipping.data.handles import refusal
from surefeed._shipping.descriptors import Packing
from surefeed._shipping.steps import Unshippable


class Support(Integration):
    def handles(self) -> Iterable[Handle]:
        transaction = refusal("an LMDB transaction; keep the environment, and begin one for each read")
        return [("lmdb", "Environment", reduce_lmdb), ("lmdb", "Transaction", transaction)]


def reduce_lmdb(environment: Any, packer: Packing) -> Any:
    flags, info = environment.flags(), environment.info()
    path = os.path.abspath(environment.path())
    data = existing_file(os.path.join(path, "data.mdb") if flags["subdir"] else path, environment, packer)
    if system.abilities().procfs:
        with open("/proc/self/maps", errors="surrogateescape") as maps:
            if f" {os.path.realpath(data.path)}\n" not in maps.read():
                raise Unshippable(environment, f"an LMDB environment that is no longer at {path!r}")
    options = {**flags, "map_size": info["map_size"], "max_readers": info["max_readers"], "max_dbs": 128}
    return _lmdb, (data, path, options)


def _lmdb(data: FileIdentity, path: str, options: dict[str, Any]) -> Any:
    data.check()
    return importlib.import_module("lmdb").open(path, create=False, **options)

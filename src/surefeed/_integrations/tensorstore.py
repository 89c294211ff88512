"""TensorStore: stores that can't travel are refused, and stores serve as arrays."""

import contextlib
import re
from collections.abc import Iterable
from typing import Any

from surefeed._base.integrations import Handle, Integration, is_instance
from surefeed._data.arrays.readers import Reader
from surefeed._data.arrays.zarrs import TensorStoreReader
from surefeed._shipping.descriptors import Packing
from surefeed._shipping.steps import Unshippable


class Support(Integration):
    def handles(self) -> Iterable[Handle]:
        return [("tensorstore", "TensorStore", _tensorstore), ("tensorstore", "KvStore", _tensorstore)]

    def array_reader(self, source: Any, name: str) -> Reader | None:
        return TensorStoreReader(name, source) if is_instance(source, "tensorstore", "TensorStore") else None


def _tensorstore(store: Any, _: Packing) -> Any:
    """Its pickle is only its address, so what lives in this process would read as the fill value."""
    if store.transaction is not None:
        raise Unshippable(store, "a TensorStore in an open transaction", needs_this_process=True)
    with contextlib.suppress(ValueError):
        if re.search(r"'driver': 'memory'|memory://", str(store.spec().to_json())):
            raise Unshippable(store, "a TensorStore that lives in memory", needs_this_process=True)
    return NotImplemented

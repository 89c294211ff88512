"""The order for each kind of dataset."""

from surefeed._batches.spec import Kind
from surefeed._config import LoaderConfig
from surefeed._order.map_order import MapOrder
from surefeed._order.order import Order
from surefeed._order.stream_order import StreamOrder

_ORDERS: dict[Kind, type[Order]] = {"map": MapOrder, "stream": StreamOrder}


def order_type(config: LoaderConfig) -> type[Order]:
    return _ORDERS[config.spec.kind]

"""Fresh workers: forks of the clean server, which are sent a copy of the dataset."""

from surefeed._base import system
from surefeed._base.errors import Notices
from surefeed._executors.handle import Waiting, Worker
from surefeed._executors.local.worker import start_fresh
from surefeed._executors.shipped import Shipment, ShippingLauncher, pool_sizes


class FreshLauncher(ShippingLauncher):
    def __init__(self, shipment: Shipment, workers: int, notices: Notices) -> None:
        super().__init__(shipment, notices)
        self._defaults = pool_sizes(system.core_share() / workers)

    def start(self, count: int, waiting: Waiting | None) -> list[Worker]:
        summary, payload = self.shipment.summary, self.shipment.descriptors
        return [*start_fresh(count, payload, summary.wants_template, self._defaults, summary.libraries, waiting)]

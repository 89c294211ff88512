"""What a loader learns about its workers, and keeps for its later epochs."""

from surefeed._base.errors import FallbackWarning, Notices, warn
from surefeed._executors.protocol import StartMethod
from surefeed._executors.ray.cluster import IdleActors
from surefeed._shipping.steps import CannotShip


class StartState:
    def __init__(self, notices: Notices) -> None:
        self.method = StartMethod("none", "no epoch has started")
        self.learnt: StartMethod | None = None  # once found necessary, it holds for every epoch
        self.unshippable: CannotShip | None = None
        self.own_errors: set[str] = set()  # kinds that are known not to be the fork's doing
        self.idle_actors = IdleActors()
        self.notices = notices

    def learn(self, method: StartMethod) -> None:
        self.method = self.learnt = method

    def fall_back(self, reason: str) -> None:
        text = f"{reason[:1].upper()}{reason[1:]}" if reason.startswith(("the ", "a ")) else reason
        warn(f"{text}. Loading in the training process instead, with no workers.", FallbackWarning)
        self.learn(StartMethod("none", reason))

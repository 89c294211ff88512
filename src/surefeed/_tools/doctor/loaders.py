"""The loaders that a script has built, and the one to examine."""

import inspect
import os
import site
import sysconfig
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch.utils.data import IterableDataset, SequentialSampler

from surefeed._base import integrations
from surefeed._base.errors import PACKAGE

_LIBRARIES = (PACKAGE, "<", sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())


@dataclass
class Built:
    number: int
    loader: Any
    line: str

    def __str__(self) -> str:
        return f"{self.number}: {type(self.loader.dataset).__name__}, built at {self.line}"

    @property
    def shuffles(self) -> bool:
        sampler = self.loader.sampler
        if isinstance(self.loader.dataset, IterableDataset):
            return False
        if type(sampler) is SequentialSampler:
            sampler = getattr(self.loader.batch_sampler, "sampler", self.loader.batch_sampler) or sampler
        return bool(getattr(sampler, "shuffle", not isinstance(sampler, (SequentialSampler, range, list))))


def _callers() -> list[FrameType]:
    """From the one that called a loader's constructor outwards."""
    frames, frame = [], inspect.currentframe()
    while frame := frame and frame.f_back:
        frames.append(frame)
    constructors = [n for n, each in enumerate(frames) if each.f_code.co_name == "__init__"]
    return frames[constructors[0] + 1 if constructors else 0 :]


class Loaders:
    """They are numbered from 1, as the script builds them."""

    def __init__(self, wanted: int | None) -> None:
        self.built: list[Built] = []
        self._wanted = wanted

    def note(self, loader: Any) -> Built:
        for built in self.built:
            if built.loader is loader:
                return built
        callers = _callers()
        own = next((each for each in callers if not each.f_code.co_filename.startswith(_LIBRARIES)), callers[0])
        before = callers[: callers.index(own)]
        if any("lightning" in (name := each.f_globals.get("__name__", "")) or "accelerate" in name for each in before):
            for built in reversed(self.built):  # a framework's copy stands for the script's own
                if built.loader.dataset is loader.dataset:
                    built.loader = loader
                    return built
        self.built.append(
            Built(len(self.built) + 1, loader, f"{os.path.basename(own.f_code.co_filename)}:{own.f_lineno}")
        )
        return self.built[-1]

    def choose(self, iterated: Any | None) -> Built | None:
        """None to let the script go on. With nothing `iterated`, the script has ended."""
        current = None if iterated is None else self.note(iterated)
        if self._wanted:
            return self.built[self._wanted - 1] if self._wanted <= len(self.built) else None
        is_training_stream = current and isinstance(current.loader.dataset, IterableDataset) and torch.is_grad_enabled()
        if current and (current.shuffles or is_training_stream):
            return current
        if current and any(library.is_before_training() for library in integrations.loaded()):
            return None
        return next((built for built in self.built if built.shuffles), current or next(iter(self.built), None))

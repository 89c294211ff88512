"""timm: its twins of torchvision's transforms, for the fast path."""

import sys
from typing import Any

from surefeed._base.integrations import Integration
from surefeed._fastpath.pictures import Step
from surefeed._integrations import torchvision

_HOME = "timm.data.transforms"
_BY_VALUE = ("ToTensor", "MaybeToTensor", "MaybePILToTensor")


class Support(Integration):
    def step_for(self, transform: Any) -> Any:
        kind, name = type(transform), type(transform).__name__
        if kind.__module__ != _HOME or getattr(sys.modules.get(_HOME), name, None) is not kind:
            return None
        if name in _BY_VALUE:
            return Step(transform, "by value", namespaces=torchvision.modules([_HOME]))
        if name == "RandomResizedCropAndInterpolation":
            return Step(transform, "by picture", draws=True, namespaces=torchvision.modules([_HOME]))
        return None

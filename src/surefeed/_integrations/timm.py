"""timm: its twins of torchvision's transforms, for the fast path."""

import sys
from typing import Any

from surefeed._base.integrations import Integration
from surefeed._fastpath.pictures import Step
from surefeed._integrations import torchvision

_HOMES = ("timm.data.transforms", "timm.data.auto_augment", "timm.data.random_erasing")
_BY_VALUE = ("ToTensor", "MaybeToTensor", "MaybePILToTensor")
_BY_PICTURE = frozenset(
    "AugMixAugment AugmentOp AutoAugment CenterCropOrPad RandAugment RandomCropOrPad RandomErasing "
    "RandomResizedCropAndInterpolation ResizeKeepRatio ToNumpy TrimBorder".split()
)


class Support(Integration):
    def step_for(self, transform: Any) -> Any:
        kind, name = type(transform), type(transform).__name__
        if kind.__module__ not in _HOMES or getattr(sys.modules.get(kind.__module__), name, None) is not kind:
            return None
        namespaces = torchvision.modules(_HOMES)
        if name in _BY_VALUE:
            return Step(transform, "by value", namespaces=namespaces)
        facts = {"writes": name == "RandomErasing", "gains": "Resize" in name}
        return Step(transform, "by picture", True, None, namespaces, **facts) if name in _BY_PICTURE else None  # type: ignore[arg-type]

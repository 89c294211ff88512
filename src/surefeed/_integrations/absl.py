"""Abseil: the values of flags."""

import importlib
import sys
import types
from typing import Any

from surefeed._base.integrations import Integration


class Support(Integration):
    def singletons(self) -> dict[int, Any]:
        flags = getattr(sys.modules.get("absl.flags"), "FLAGS", None)
        return {id(flags): (_absl_flags, (flags.flag_values_dict(), flags.is_parsed()))} if flags else {}

    def travels_with(self, module: types.ModuleType) -> list[Any]:
        return [module.FLAGS] if module is sys.modules.get("absl.flags") else []


def _absl_flags(values: dict[str, Any], parsed: bool) -> Any:
    flags = importlib.import_module("absl.flags")
    for name, value in values.items():
        if name not in flags.FLAGS:
            flags.DEFINE(flags.ArgumentParser(), name, None, "", module_name="__main__")
        flags.FLAGS[name].value = value
    if parsed:
        flags.FLAGS.mark_as_parsed()
    return flags.FLAGS

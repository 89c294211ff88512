"""Matplotlib: `rcParams`."""

import sys
from collections.abc import Iterator

from surefeed._base.integrations import Integration, Setting


class Support(Integration):
    def settings(self) -> Iterator[Setting]:
        plots = sys.modules["matplotlib"]
        first = dict(dict.items(plots.rcParamsOrig))  # reading them in the usual way would pick a backend
        changed = {key: value for key, value in dict.items(plots.rcParams) if value != first.get(key)}
        yield Setting("matplotlib", "", "rcParams", changed, merge=True)

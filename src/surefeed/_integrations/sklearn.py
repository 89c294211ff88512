"""scikit-learn: its configuration, which is kept for each thread."""

import sys
from collections.abc import Iterator

from surefeed._base.integrations import Integration, Setting


class Support(Integration):
    def settings(self) -> Iterator[Setting]:
        yield Setting("sklearn", "", "set_config()", sys.modules["sklearn"].get_config(), merge=True)

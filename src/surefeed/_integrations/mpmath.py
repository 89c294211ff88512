"""mpmath: the precision."""

import sys
from collections.abc import Iterator

from surefeed._base.integrations import Integration, Setting


class Support(Integration):
    def settings(self) -> Iterator[Setting]:
        yield Setting("mpmath", "mp", "prec=", sys.modules["mpmath"].mp.prec)

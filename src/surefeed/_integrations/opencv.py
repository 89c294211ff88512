"""OpenCV: settings and a generator that live in compiled code."""

import sys
from collections.abc import Iterator

from surefeed._base.integrations import Integration, Setting
from surefeed._fastpath import table

table.functions("cv2", "imread", reads_file=True, is_new="always")
table.functions(
    "cv2", "GaussianBlur copyMakeBorder cvtColor equalizeHist flip imdecode merge resize rotate", is_new="always"
)


class Support(Integration):
    def settings(self) -> Iterator[Setting]:
        cv2 = sys.modules["cv2"]
        yield Setting("cv2", "", "setUseOptimized()", cv2.useOptimized())
        if cv2.getNumThreads() != cv2.getNumberOfCPUs():
            yield Setting("cv2", "", "setNumThreads()", cv2.getNumThreads())

    def seed(self, number: int) -> None:
        sys.modules["cv2"].setRNGSeed(number)

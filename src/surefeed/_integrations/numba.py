"""Numba: the generators that compiled functions draw from, which `random.seed` and NumPy's do not reach."""

import sys

from surefeed._base.integrations import Integration


class Support(Integration):
    def seed(self, number: int) -> None:
        """The public way is to compile a function that seeds, which would take each worker a second."""
        if helpers := sys.modules.get("numba._helperlib"):
            helpers.rnd_seed(helpers.rnd_get_np_state_ptr(), number)
            helpers.rnd_seed(helpers.rnd_get_py_state_ptr(), number ^ 0x55555555)

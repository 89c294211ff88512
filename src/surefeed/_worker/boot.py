"""The script that the server runs, and, where there is no safe fork, each worker too.

It is started by path, and finds the package from there, so that both sides run the same code.
"""

import gc
import importlib.util
import json
import os
import sys


def main() -> None:
    gc.disable()  # importing torch is a fifth faster without it
    role, arguments, system, sys.path[:] = json.loads(sys.argv[1])
    folder = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    if "surefeed" not in sys.modules:
        spec = importlib.util.spec_from_file_location("surefeed", os.path.join(folder, "__init__.py"))
        assert spec and spec.loader
        sys.modules["surefeed"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["surefeed"])
    importlib.import_module("surefeed._base.system").tell(system)
    getattr(importlib.import_module("surefeed._worker.server"), role)(*arguments)


if __name__ == "__main__":
    main()

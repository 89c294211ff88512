"""Run PyTorch's own loader tests with surefeed's class in place of torch's.

Usage: python scripts/torch_tests.py PATH [pytest's arguments]

PATH is a checkout of PyTorch, best of the installed version, or one test file. PyTorch's tests need `expecttest`.
"""

import sys
from pathlib import Path

import pytest
import torch

import surefeed


def main() -> int:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    path = Path(sys.argv[1]).expanduser().resolve()
    names = [path / folder / name for folder in ("test", ".") for name in ("test_dataloader.py", "test_datapipe.py")]
    files = [file for file in (path, *names) if file.is_file()]
    if not files:
        sys.exit(f"{path} is no test file, and holds neither test_dataloader.py nor test_datapipe.py.")
    torch.utils.data.DataLoader = surefeed.DataLoader
    return pytest.main([*map(str, files), "--noconftest", "--timeout=120", *sys.argv[2:]])


if __name__ == "__main__":
    sys.exit(main())

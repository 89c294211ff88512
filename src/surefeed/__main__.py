"""`python -m surefeed`."""

from ._tools.command import main

if __name__ == "__main__":
    main()

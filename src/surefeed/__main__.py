"""`python -m surefeed`."""

from surefeed._tools.command import main

if __name__ == "__main__":
    main()

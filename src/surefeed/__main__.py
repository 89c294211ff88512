"""`python -m surefeed`."""

from surefeed._cli.command import main

if __name__ == "__main__":
    main()

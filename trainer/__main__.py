"""`python -m restrike` is the `restrike` command."""

from restrike.cli import main

if __name__ == "__main__":
    raise SystemExit(main())

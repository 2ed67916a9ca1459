"""The entry point of `python -m rankstream`."""

from rankstream.cli import main

if __name__ == "__main__":
    main()

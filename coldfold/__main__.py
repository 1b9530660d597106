"""The entry point of `python -m coldfold`."""

import sys

lazy from coldfold.cli.main import main

# `-m` prepends the working directory, where a user's numpy.py would shadow the library.
if not sys.flags.safe_path:
    del sys.path[0]
main()

import sys

# `python -m` puts the current folder first, where a user's `random.py` would hide the one we need.
# The doctor keeps that order, to find the packages that the user's program would.
if sys.argv[1:2] != ["doctor"]:
    sys.path.append(sys.path.pop(0))

from ._cli.main import main

sys.exit(main())

"""python -m experiments NAME [FLAGS]"""

import importlib
import sys

from experiments import harness

if sys.argv[1:] and sys.argv[1] in harness.NAMES:
    harness.main(sys.argv[1], sys.argv[2:])
else:
    print("usage: python -m experiments NAME [--seed N] [--quick] [--out FOLDER] [--draw] [--help]")
    for name in harness.NAMES:
        about = importlib.import_module(f"experiments.{name}").__doc__
        print(f"  {name:<22}{about.splitlines()[0]}")
    if sys.argv[1:] and sys.argv[1] not in ("-h", "--help"):
        sys.exit(f"The first argument must be one of these names, not {sys.argv[1]!r}.")

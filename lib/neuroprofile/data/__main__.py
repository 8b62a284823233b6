"""`python -m neuroprofile.data`: fill the cache with Fashion-MNIST, unless this machine already has it."""

import pkgutil
import sys

from neuroprofile.data import BUILT_IN_SETS

if __name__ == "__main__":
    try:
        pkgutil.resolve_name(BUILT_IN_SETS).fill_cache()
    except ValueError as error:
        print(error, file=sys.stderr)
        sys.exit(2)

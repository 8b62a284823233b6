"""`python -m neuroprofile.study.fetch_data`: fill the cache with Fashion-MNIST, unless this machine already has it."""

import sys

from neuroprofile.study.builtin import download_debian_package, download_official, find_or_fetch

if __name__ == "__main__":
    try:
        find_or_fetch(None, [download_debian_package, download_official])
    except ValueError as error:
        print(error, file=sys.stderr)
        sys.exit(2)

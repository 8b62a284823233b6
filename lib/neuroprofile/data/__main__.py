"""`python -m neuroprofile.data`: fill the cache with Fashion-MNIST, unless this machine already has it."""

import shutil
import sys

from neuroprofile.data.builtin import download_debian_package, download_official, find_or_fetch


def main() -> int:
    has_apt = shutil.which("apt-get") and shutil.which("dpkg-deb")
    try:
        find_or_fetch(None, [download_debian_package, download_official] if has_apt else [download_official])
    except ValueError as error:
        print(error, file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())

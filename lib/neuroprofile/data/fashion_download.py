"""Fetching Fashion-MNIST into the cache, from its authors or as Debian's package."""

import subprocess
import tempfile
from pathlib import Path

from neuroprofile.data.fashion_files import CHECKSUMS, copy_checked

OFFICIAL_ADDRESS = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"
DEBIAN_PACKAGE = "dataset-fashion-mnist"
DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")

_SILENCE_SECONDS = 30
_APT_SECONDS = 600


def download_official(cache: Path) -> None:
    import pooch  # here, since it is seldom needed

    with tempfile.TemporaryDirectory() as scratch:
        for name in CHECKSUMS:
            # No hash for pooch, since ours are of the unzipped bytes.
            pooch.HTTPDownloader(timeout=_SILENCE_SECONDS)(
                f"{OFFICIAL_ADDRESS}/{name}.gz", f"{scratch}/{name}.gz", None
            )
        copy_checked(Path(scratch), cache)


def download_debian_package(cache: Path) -> None:
    """Unpack the package without installing it. apt's state is private, so this needs no root."""
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        (scratch / "lists/partial").mkdir(parents=True)
        (scratch / "cache/archives/partial").mkdir(parents=True)
        apt = ["apt-get", "-o", f"Dir::State::Lists={scratch}/lists", "-o", f"Dir::Cache={scratch}/cache"]
        # Not checked: one broken source fails the update, though another may well offer the package.
        _run([*apt, "update"], scratch, check=False)
        _run([*apt, "download", DEBIAN_PACKAGE], scratch)
        _run(["dpkg-deb", "-x", *map(str, scratch.glob("*.deb")), "unpacked"], scratch)
        copy_checked(scratch / "unpacked" / DEBIAN_FOLDER.relative_to("/"), cache)


def _run(command: list[str], folder: Path, *, check: bool = True) -> None:
    try:
        subprocess.run(
            command, cwd=folder, check=check, capture_output=True, errors="replace", timeout=_APT_SECONDS
        )
    except subprocess.CalledProcessError as error:
        reason = error.stderr.strip().rpartition("\n")[2]
        raise ValueError(f"{command[0]} failed ({reason}).") from error
    except subprocess.TimeoutExpired as error:
        raise ValueError(f"{command[0]} did not finish in {_APT_SECONDS} s.") from error

"""The package's own Python, from conda-forge. Run as a module, it writes the lock file for this machine's processor."""

import json
import platform
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

from installer import HERE, PREFIX, run

VERSION = "3.13"
_LOCK = HERE / f"python-{platform.machine()}.lock"
# The node's CAs are used. The rest serves only a terminal, a screen or a compiler.
_LEFT_OUT = (
    "ca-certificates",
    "ld_impl",
    "libgomp",
    "_openmp_mutex",
    "ncurses",
    "pip",
    "readline",
    "tk",
    "tzdata",
    "zstd",
)
_UNUSED = (
    *(
        "conda-meta",
        "etc",
        "include",
        "share",
        "ssl/misc",
        "*-conda-linux-gnu",
        "lib/*.a",
        "lib/cmake",
        "lib/pkgconfig",
    ),
    *("lib/lib*san.so*", "lib/libitm.so*", "lib/libquadmath.so*", "lib/libpython*", "lib/python*/config-*"),
    *(f"lib/python*/{name}" for name in ("ensurepip", "idlelib", "test", "tkinter", "turtledemo", "site-packages/*")),
    *(f"lib/python*/lib-dynload/{name}*" for name in ("_curses", "_test", "_tkinter", "readline", "xx")),
)


def install(folder: Path) -> list[dict[str, Any]]:
    """Puts Python in `folder`, ready to be moved to PREFIX. Returns the record of each conda package."""
    if not _LOCK.exists():
        sys.exit(f"There is no {_LOCK.name} for this processor; `make lock` writes one.")
    wanted = dict(line.split() for line in _LOCK.read_text().splitlines())
    # micromamba adds pip even so. It is deleted below.
    records = [record for record in _create(folder, "--no-deps", *wanted) if record["name"] != "pip"]
    if (found := {_spec(record): record["sha256"] for record in records}) != wanted:
        sys.exit(f"These differ from {_LOCK.name}: {', '.join(spec for spec, _ in found.items() ^ wanted.items())}")
    for record in records:
        if (licenses := Path(record["extracted_package_dir"], "info/licenses")).is_dir():
            shutil.copytree(licenses, folder / "licenses" / record["name"])
    tools = [path for path in (folder / "bin").iterdir() if path.name != f"python{VERSION}"]
    for path in (*tools, *(path for pattern in _UNUSED for path in folder.glob(pattern))):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
    return records


def _create(folder: Path, *arguments: str) -> list[dict[str, Any]]:
    if shutil.which("micromamba") is None:
        sys.exit("This needs micromamba, which fetches Python from conda-forge.")
    # Without the new prefix, OpenSSL would look for its CAs under the build's folder.
    place = ("--prefix", folder, "--relocate-prefix", PREFIX, "--always-copy")
    options = ("--yes", "--quiet", *place, "--override-channels", "-c", "conda-forge")
    run("micromamba", "create", *options, *arguments)
    return [json.loads(path.read_text()) for path in sorted(folder.glob("conda-meta/*.json"))]


def _spec(record: dict[str, Any]) -> str:
    return f"{record['name']}={record['version']}={record['build']}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        solved = _create(Path(scratch, "python"), f"python={VERSION}")
    _LOCK.write_text(
        "".join(f"{_spec(each)} {each['sha256']}\n" for each in solved if not each["name"].startswith(_LEFT_OUT))
    )

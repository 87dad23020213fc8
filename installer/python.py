"""The package's own Python, from conda-forge. Run as a module, it writes the lock file for each processor."""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

from installer import HERE, PREFIX, PROCESSORS, run

VERSION = "3.13"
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


def install(folder: Path, processor: str) -> list[dict[str, Any]]:
    """Puts Python in `folder`, ready to be moved to PREFIX. Returns the record of each conda package."""
    lock = _lock_file(processor)
    wanted = dict(line.split() for line in lock.read_text("utf-8").splitlines())
    # micromamba adds pip even so. It is deleted below.
    records = [record for record in _create(folder, processor, "--no-deps", *wanted) if record["name"] != "pip"]
    if (found := {_spec(record): record["sha256"] for record in records}) != wanted:
        sys.exit(f"These differ from {lock.name}: {', '.join(spec for spec, _ in found.items() ^ wanted.items())}")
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


def _lock_file(processor: str) -> Path:
    return HERE / f"python-{processor}.lock"


def _create(folder: Path, processor: str, *arguments: str) -> list[dict[str, Any]]:
    if shutil.which("micromamba") is None:
        sys.exit("This needs micromamba, which fetches Python from conda-forge.")
    # Without the new prefix, OpenSSL would look for its CAs under the build's folder.
    place = ("--prefix", folder, "--relocate-prefix", PREFIX, "--always-copy")
    platform = "linux-64" if processor == "x86_64" else f"linux-{processor}"
    options = (
        "--yes",
        "--quiet",
        "--no-pyc",
        "--platform",
        platform,
        *place,
        "--override-channels",
        "-c",
        "conda-forge",
    )
    run("micromamba", "create", *options, *arguments)
    return [json.loads(path.read_text("utf-8")) for path in sorted(folder.glob("conda-meta/*.json"))]


def _spec(record: dict[str, Any]) -> str:
    return f"{record['name']}={record['version']}={record['build']}"


if __name__ == "__main__":
    for name in PROCESSORS:
        with tempfile.TemporaryDirectory() as scratch:
            solved = _create(Path(scratch, "python"), name, f"python={VERSION}")
        kept = (each for each in solved if not each["name"].startswith(_LEFT_OUT))
        _lock_file(name).write_text("".join(f"{_spec(each)} {each['sha256']}\n" for each in kept), "utf-8")

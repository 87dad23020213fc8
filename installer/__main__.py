"""Packs the .deb and the .rpm, and leaves them in dist/ with their bills of materials and checksums.

With the argument `release`, it does so for every processor, adds the wheel, and signs with $SIGNING_KEY if that is set.
Two builds of one commit give the same bytes.
"""

import json
import os
import platform
import shutil
import sys
from pathlib import Path

from installer import HERE, PREFIX, PROCESSORS, ROOT, run, tree
from kmsplugin import __version__

_SUMMARY = "Kubernetes KMS v2 plugin for a local keyring, Vault or a PKCS#11 HSM"
_DESCRIPTION = "It wraps the keys that encrypt etcd, and brings its own Python."
_WORK, _DIST = ROOT / "build/package", ROOT / "dist"


def _script(name: str, condition: str = "true") -> str:
    return f"if {condition}; then\n{(HERE / 'scripts' / name).read_text('utf-8')}fi\n"


def _deb(root: Path, release: str, processor: str) -> Path:
    tree.trust(root, "/etc/ssl/certs/ca-certificates.crt")
    control = {
        "Package": "kmsplugin",
        "Version": f"{__version__}-{release}",
        "Architecture": processor,
        "Maintainer": "The kmsplugin project",
        "Section": "admin",
        "Installed-Size": sum(path.lstat().st_size for path in root.rglob("*") if not path.is_dir()) >> 10,
        "Depends": f"libc6 (>= {tree.GLIBC}), libstdc++6, systemd",
        # Not Recommends, with which apt would want a network.
        "Suggests": "ca-certificates, tpm2-tools",
        "Description": f"{_SUMMARY}\n {_DESCRIPTION}",
    }
    folder = root / "DEBIAN"
    folder.mkdir()
    (folder / "control").write_text("".join(f"{name}: {value}\n" for name, value in control.items()), "utf-8")
    for name, script in {
        "postinst": _script("after-install.sh", '[ "$1" = configure ]'),
        "prerm": _script("before-removal.sh", '[ "$1" = remove ]'),
        "postrm": _script("after-removal.sh", '[ "$1" = remove ]'),
    }.items():
        (folder / name).write_text(f"#!/bin/sh\nset -e\n{script}", "utf-8")
        (folder / name).chmod(0o755)
    package = _DIST / f"kmsplugin_{__version__}-{release}_{processor}.deb"
    run("dpkg-deb", "--root-owner-group", "-Zxz", "-z3", "--build", root, package)
    shutil.rmtree(folder)
    return package


def _rpm(root: Path, release: str, processor: str) -> Path:
    tree.trust(root, "/etc/pki/tls/certs/ca-bundle.crt")
    owned = [Path("/usr/share/doc/kmsplugin"), PREFIX]
    paths = (Path("/", path.relative_to(root)) for path in sorted(root.rglob("*")) if not path.is_dir())
    listed = [*owned, *(path for path in paths if not any(map(path.is_relative_to, owned)))]
    scripts = {
        # It runs after an upgrade has removed the old version's files, unlike %post.
        "posttrans": _script("after-install.sh"),
        "preun": _script("before-removal.sh", '[ "$1" = 0 ]'),
        "postun": _script("after-removal.sh", '[ "$1" = 0 ]'),
    }
    spec = [
        *("Name: kmsplugin", f"Version: {__version__}", f"Release: {release}", f"Summary: {_SUMMARY}"),
        f"License: See {PREFIX}/sbom.cdx.json",
        *("AutoReqProv: no", f"Requires: glibc >= {tree.GLIBC}, libstdc++.so.6()(64bit), systemd"),
        *("%description", _DESCRIPTION, "%install", f"cp -al '{root}/.' '%{{buildroot}}'"),
        *(f"%{name}\nset -e\n{script.replace('%', '%%')}" for name, script in scripts.items()),
        *("%files", "%defattr(-,root,root,-)", *map(str, listed)),
    ]
    (_WORK / "kmsplugin.spec").write_text("\n".join(spec) + "\n", "utf-8")
    name = f"kmsplugin-{__version__}-{release}.{processor}.rpm"
    macros = {"_topdir": _WORK / "rpm", "_rpmdir": _DIST, "_rpmfilename": name, "_binary_payload": "w3T2.xzdio"}
    # The files stay just as the .deb has them.
    macros |= {
        "__os_install_post": "%{nil}",
        "_build_id_links": "none",
        "debug_package": "%{nil}",
        "_buildhost": "localhost",
        "use_source_date_epoch_as_buildtime": 1,
        "clamp_mtime_to_source_date_epoch": 1,
    }
    run(
        "rpmbuild",
        "--quiet",
        "-bb",
        f"--target={processor}-linux",
        *(f"--define={key} {value}" for key, value in macros.items()),
        _WORK / "kmsplugin.spec",
    )
    return _DIST / name


def _packages(processor: str) -> list[Path]:
    native = _WORK / "root"
    root = native if processor == platform.machine() else _WORK / f"root-{processor}"
    release, bill = os.environ.get("RELEASE", "1"), _DIST / f"kmsplugin-{__version__}.{processor}.cdx.json"
    bill.write_text(json.dumps(tree.build(root, __version__, processor, native), indent=2) + "\n", "utf-8")
    return [_deb(root, release, PROCESSORS[processor]), _rpm(root, release, processor), bill]


def _wheel() -> Path:
    run(sys.executable, "-m", "build", "--quiet", "--wheel", "--outdir", _DIST, ROOT)
    return _DIST / f"kmsplugin-{__version__}-py3-none-any.whl"


def main() -> None:
    releasing, key = sys.argv[1:] == ["release"], os.environ.get("SIGNING_KEY")
    for program, package in {"dpkg-deb": "dpkg", "rpmbuild": "rpm", **({"gpg": "gnupg"} if key else {})}.items():
        if shutil.which(program) is None:
            sys.exit(f"This needs {program}, from the package {package}.")
    if releasing and run("git", "-C", ROOT, "status", "--porcelain"):
        sys.exit("A release is built from a commit. Commit or remove your changes first.")
    if "SOURCE_DATE_EPOCH" not in os.environ and (ROOT / ".git").exists():
        # Every packing tool takes this for the time of the build, and of each file that is newer.
        os.environ["SOURCE_DATE_EPOCH"] = run("git", "-C", ROOT, "log", "-1", "--format=%ct").strip()
    os.umask(0o022)
    for folder in (_WORK, _DIST):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
    processors = dict.fromkeys([platform.machine(), *(PROCESSORS if releasing else ())])
    made = sorted([*(path for each in processors for path in _packages(each)), *([_wheel()] if releasing else [])])
    sums = _DIST / "SHA256SUMS"
    sums.write_text("".join(f"{tree.sha256(path)}  {path.name}\n" for path in made), "utf-8")
    if key:
        run("gpg", "--local-user", key, "--armor", "--detach-sign", sums)
    print(*(path.relative_to(ROOT) for path in sorted(_DIST.iterdir())), sep="\n")


main()

"""Packs one tree as a .deb and as an .rpm, and leaves them in dist/ with their checksums and bill of materials."""

import json
import os
import platform
import shutil
import sys
from pathlib import Path

from installer import HERE, PREFIX, ROOT, run, tree
from kmsplugin import __version__

_SUMMARY = "Kubernetes KMS v2 plugin for a local keyring, Vault or a PKCS#11 HSM"
_DESCRIPTION = "It wraps the keys that encrypt etcd, and brings its own Python."
_WORK, _DIST = ROOT / "build/package", ROOT / "dist"


def _script(name: str, condition: str = "true") -> str:
    return f"if {condition}; then\n{(HERE / 'scripts' / name).read_text()}fi\n"


def _deb(root: Path, release: str) -> Path:
    tree.trust(root, "/etc/ssl/certs/ca-certificates.crt")
    processor = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
    control = {
        "Package": "kmsplugin",
        "Version": f"{__version__}-{release}",
        "Architecture": processor,
        "Maintainer": "The kmsplugin project",
        "Section": "admin",
        "Installed-Size": run("du", "-sk", root).split()[0],
        "Depends": f"libc6 (>= {tree.GLIBC}), libstdc++6, systemd",
        # Not Recommends, with which apt would want a network.
        "Suggests": "ca-certificates, tpm2-tools",
        "Description": f"{_SUMMARY}\n {_DESCRIPTION}",
    }
    folder = root / "DEBIAN"
    folder.mkdir()
    (folder / "control").write_text("".join(f"{name}: {value}\n" for name, value in control.items()))
    for name, script in {
        "postinst": _script("after-install.sh", '[ "$1" = configure ]'),
        "prerm": _script("before-removal.sh", '[ "$1" = remove ]'),
        "postrm": _script("after-removal.sh", '[ "$1" = remove ]'),
    }.items():
        (folder / name).write_text(f"#!/bin/sh\nset -e\n{script}")
        (folder / name).chmod(0o755)
    package = _DIST / f"kmsplugin_{__version__}-{release}_{processor}.deb"
    run("dpkg-deb", "--root-owner-group", "-Zxz", "-z3", "--build", root, package)
    shutil.rmtree(folder)
    return package


def _rpm(root: Path, release: str) -> Path:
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
    (_WORK / "kmsplugin.spec").write_text("\n".join(spec) + "\n")
    name = f"kmsplugin-{__version__}-{release}.{platform.machine()}.rpm"
    macros = {"_topdir": _WORK / "rpm", "_rpmdir": _DIST, "_rpmfilename": name, "_binary_payload": "w3T0.xzdio"}
    # The files stay just as the .deb has them.
    macros |= {
        "__os_install_post": "%{nil}",
        "_build_id_links": "none",
        "debug_package": "%{nil}",
        "_buildhost": "localhost",
    }
    run(
        "rpmbuild",
        "--quiet",
        "-bb",
        *(f"--define={key} {value}" for key, value in macros.items()),
        _WORK / "kmsplugin.spec",
    )
    return _DIST / name


def main() -> None:
    for program, package in {"dpkg-deb": "dpkg", "rpmbuild": "rpm"}.items():
        if shutil.which(program) is None:
            sys.exit(f"This needs {program}, from the package {package}.")
    os.umask(0o022)
    shutil.rmtree(_WORK, ignore_errors=True)
    _WORK.mkdir(parents=True)
    _DIST.mkdir(exist_ok=True)
    for old in (*_DIST.glob("kmsplugin_*.deb"), *_DIST.glob("kmsplugin-*.rpm")):
        old.unlink()
    root, release, bill = _WORK / "root", os.environ.get("RELEASE", "1"), _DIST / f"kmsplugin-{__version__}.cdx.json"
    bill.write_text(json.dumps(tree.build(root, __version__), indent=2) + "\n")
    made = [_deb(root, release), _rpm(root, release), bill]
    (_DIST / "SHA256SUMS").write_text("".join(f"{tree.sha256(path)}  {path.name}\n" for path in made))
    print(*(path.relative_to(ROOT) for path in (*made, _DIST / "SHA256SUMS")), sep="\n")


main()

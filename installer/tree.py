"""The files that both packages install."""

import hashlib
import json
import shutil
import sys
from pathlib import Path
from typing import Any

from installer import PREFIX, ROOT, python, run

GLIBC = "2.28"
_COMPLETIONS = {
    "bash": "bash-completion/completions/kmsplugin",
    "zsh": "zsh/vendor-completions/_kmsplugin",
    "fish": "fish/vendor_completions.d/kmsplugin.fish",
}
MANUAL = ("docs", "deploy", "systemd", "proto")  # These folders ship with the pages at the top of the checkout.
_LAUNCHER = f"#!{PREFIX}/bin/python{python.VERSION} -I\nfrom kmsplugin.__main__ import main\n\nmain()\n"
_LIBRARY = f"lib/python{python.VERSION}"


def build(root: Path, version: str, processor: str, native: Path) -> dict[str, Any]:
    """Returns their bill of materials. `native` is the root that was built for this machine, which may be this one."""
    own = root / PREFIX.relative_to("/")
    components = [_conda_component(record) for record in python.install(own, processor)]
    components += [_wheel_component(item) for item in _install_wheels(own, processor, root.with_name("wheels.json"))]
    components.sort(key=lambda each: each["bom-ref"])
    shutil.copytree(ROOT / "kmsplugin", own / _LIBRARY / "site-packages/kmsplugin", ignore=_no_caches)
    # The daemon cannot write here, so it would compile at each start. A package's times are not its files' own.
    compiled = ("-q", "-f", "--invalidation-mode", "unchecked-hash", "-s", root, "-p", "/", own / _LIBRARY)
    # Bytecode is the same for every processor.
    run(native / PREFIX.relative_to("/") / f"bin/python{python.VERSION}", "-I", "-B", "-m", "compileall", *compiled)

    _write(root / "usr/bin/kmsplugin", _LAUNCHER, 0o755)
    units = sorted(path.name for kind in ("service", "timer") for path in (ROOT / "systemd").glob(f"*.{kind}"))
    for unit in units:
        text = (ROOT / "systemd" / unit).read_text("utf-8").replace("/opt/kmsplugin/bin/", "/usr/bin/")
        _write(root / "usr/lib/systemd/system" / unit, text)
    _write(root / "usr/lib/sysusers.d/kmsplugin.conf", (ROOT / "systemd/kmsplugin.sysusers").read_text("utf-8"))
    for shell, place in _COMPLETIONS.items():
        script = run(sys.executable, "-m", "kmsplugin", _KMSPLUGIN_COMPLETE=f"{shell}_source")
        _write(root / "usr/share" / place, script)
    # What the instructions for pip copy into /etc, where it would hide the package's own.
    by_hand = (ROOT / "systemd" / name for name in (*units, "kmsplugin.sysusers"))
    _write(own / "known-units.sha256", "".join(f"{sha256(path)}\n" for path in by_hand))

    docs = root / "usr/share/doc/kmsplugin"
    for name in MANUAL:
        shutil.copytree(ROOT / name, docs / name)
    for page in ROOT.glob("*.md"):
        shutil.copy(page, docs)
    product = {"type": "application", "bom-ref": "kmsplugin", "name": "kmsplugin", "version": version}
    bill = {
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "version": 1,
        "metadata": {"component": product},
        "components": components,
        "dependencies": [{"ref": "kmsplugin", "dependsOn": [each["bom-ref"] for each in components]}],
    }
    _write(own / "sbom.cdx.json", json.dumps(bill, indent=2) + "\n")
    run("chmod", "-R", "u+w,go=u-w", root)
    # Packing tools keep a time that is older than the build's, and a checkout's or a download's would differ.
    run("find", root, "-exec", "touch", "--no-dereference", "{}", "+")
    return bill


def trust(root: Path, bundle: str) -> None:
    """Points the package's OpenSSL at the distribution's CAs."""
    folder = root / PREFIX.relative_to("/") / "ssl"
    shutil.rmtree(folder / "certs", ignore_errors=True)
    for name, target in {"cert.pem": bundle, "certs": "/etc/ssl/certs"}.items():
        (folder / name).unlink(missing_ok=True)
        (folder / name).symlink_to(target)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _install_wheels(own: Path, processor: str, report: Path) -> list[dict[str, Any]]:
    """Only wheels that run on the oldest glibc that we support, whichever this machine has."""
    tags = [f"manylinux_2_{minor}" for minor in range(int(GLIBC[2:]), 16, -1)] + ["manylinux2014"]
    run(
        *(sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--require-hashes", "--only-binary=:all:"),
        *("--python-version", python.VERSION, *(f"--platform={tag}_{processor}" for tag in tags)),
        *("--target", own / _LIBRARY / "site-packages", "--report", report, "-r", ROOT / "requirements.lock"),
    )
    shutil.rmtree(own / _LIBRARY / "site-packages/bin", ignore_errors=True)
    # Those scripts named this machine's Python, so their digests would differ from one build to the next.
    for record in (own / _LIBRARY).glob("site-packages/*.dist-info/RECORD"):
        lines = record.read_text("utf-8").splitlines(keepends=True)
        _write(record, "".join(line for line in lines if not line.startswith("../")))
    return list(json.loads(report.read_text("utf-8"))["install"])


def _conda_component(record: dict[str, Any]) -> dict[str, Any]:
    where = f"build={record['build']}&channel=conda-forge&subdir={record['subdir']}"
    url = f"pkg:conda/{record['name']}@{record['version']}?{where}"
    return _component(record["name"], record["version"], url, record["sha256"], record.get("license"))


def _wheel_component(item: dict[str, Any]) -> dict[str, Any]:
    about, digest = item["metadata"], item["download_info"]["archive_info"]["hashes"]["sha256"]
    url = f"pkg:pypi/{about['name'].lower().replace('_', '-')}@{about['version']}"
    license_name = about.get("license_expression") or about.get("license", "").partition("\n")[0]
    return _component(about["name"], about["version"], url, digest, license_name)


def _component(name: str, version: str, url: str, digest: str, license_name: str | None) -> dict[str, Any]:
    fields = {"type": "library", "bom-ref": url, "name": name, "version": version, "purl": url}
    licenses = {"licenses": [{"license": {"name": license_name}}]} if license_name else {}
    return {**fields, "hashes": [{"alg": "SHA-256", "content": digest}], **licenses}


def _write(path: Path, text: str, mode: int = 0o644) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, "utf-8")
    path.chmod(mode)


_no_caches = shutil.ignore_patterns("__pycache__")

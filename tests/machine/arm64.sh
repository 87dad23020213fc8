#!/bin/bash
# Runs the daemon of the arm64 package in dist/ under qemu-user, for a round trip on each backend.
set -euo pipefail
. "$(dirname "$0")/base.sh"
need qemu-aarch64-static qemu-user-static
root=$machine/arm64

rm -rf "$root"
mkdir -p "$root"/apt/{lists,archives}/partial
touch "$root/apt/status"
# Debian's arm64 libraries and SoftHSM, through an apt state of their own, so that this machine's stays as it is.
apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Dir::State="$root/apt"
    -o Dir::State::status="$root/apt/status" -o Dir::Cache="$root/apt" -o APT::Sandbox::User=root)
"${apt[@]}" update
"${apt[@]}" install --yes --download-only --no-install-recommends libc6 libstdc++6 libsofthsm2 >/dev/null
for package in "$root"/apt/archives/*.deb dist/kmsplugin_*_arm64.deb; do dpkg-deb -x "$package" "$root"; done

# With no binfmt entry, the kernel cannot start the PKCS#11 worker. So Python is told that this script is its program.
bin=$root/usr/lib/kmsplugin/bin
printf '#!/bin/sh\nexec qemu-aarch64-static -L %s -0 "$0" %s "$@"\n' "$root" "$bin"/python3.* >"$bin/emulated"
printf '#!/bin/sh\nexec %s -I %s "$@"\n' "$bin/emulated" "$root/usr/bin/kmsplugin" >"$root/kmsplugin"
chmod +x "$bin/emulated" "$root/kmsplugin"
[ "$("$bin/emulated" -c 'import platform; print(platform.machine())')" = aarch64 ]

KMSPLUGIN_TEST_NO_SKIPS=1 KMSPLUGIN_TEST_COMMAND=$root/kmsplugin ARM64_SOFTHSM=$root/usr/lib/aarch64-linux-gnu/softhsm/libsofthsm2.so \
    .venv/bin/pytest -q tests/machine/on_arm64.py
echo "All checks passed."

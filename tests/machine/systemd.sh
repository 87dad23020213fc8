#!/bin/bash
# Boots real systemd in a container with no network, and runs in-systemd.sh there.
set -euo pipefail
. "$(dirname "$0")/base.sh"
need systemd-nspawn systemd-container

debian systemd-base systemd,dbus,python3,python3-venv,softhsm2,ca-certificates,rpm

root=$machine/systemd released=83d3624
rm -rf "$root"
cp -a "$machine/systemd-base" "$root"
mkdir "$root/checkout" "$root/released" "$root/results"
cp -r pyproject.toml requirements.lock README.md kmsplugin systemd docs deploy dist/kmsplugin{_*_amd64.deb,-*.x86_64.rpm} \
    tests/machine/{in-systemd,follow}.sh "$root/checkout"
git archive "$released" | tar -x -C "$root/released"
next_release "$root/checkout/next.deb"
echo "Fetching wheels for the container"
fetch() { .venv/bin/pip download --quiet --python-version 3.11 --only-binary :all: -d "$root/wheels" "$@"; }
fetch -r requirements.lock
fetch -r "$root/released/requirements.lock"
fetch hatchling ansible-core

cat >"$root/etc/systemd/system/check.service" <<'UNIT'
[Unit]
Wants=dbus.service multi-user.target
After=multi-user.target
SuccessAction=exit
FailureAction=exit
[Service]
Type=oneshot
WorkingDirectory=/checkout
Environment=PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheels PIP_QUIET=1
ExecStart=/bin/bash in-systemd.sh
StandardOutput=file:/results/log
UNIT

cgroup=$(findmnt -n -t cgroup2 -o TARGET | head -n 1)/kmsplugin-test-$$
mkdir "$cgroup"
trap 'find "$cgroup" -depth -type d -exec rmdir {} + || true' EXIT
(
    echo "$BASHPID" >"$cgroup/cgroup.procs"
    exec timeout --signal=KILL 1200 unshare --mount --cgroup --pid --fork --kill-child --mount-proc sh -c '
        mount -t tmpfs tmpfs /run
        mount -t cgroup2 cgroup2 /sys/fs/cgroup
        exec systemd-nspawn --register=no --keep-unit --private-network --console=pipe -D "$1" -b -- \
            systemd.unit=check.service' sh "$root"
) </dev/null >"$machine/boot.log" 2>&1 || true
cat "$root/results/log" || cat "$machine/boot.log"
grep -qx 'All checks passed.' "$root/results/log"

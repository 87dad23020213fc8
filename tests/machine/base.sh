# Sourced by the other scripts here.
cd "$(dirname "$0")/../.."
[ "$(id -u)" = 0 ] || { echo "This needs root." >&2; exit 1; }
machine=$PWD/.machine
mkdir -p "$machine"

need() {  # COMMAND DEBIAN-PACKAGE
    type -P "$1" >/dev/null && return
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends "$2" >/dev/null
}

debian() {  # NAME PACKAGES: makes a minimal Debian in .machine/NAME, once
    [ ! -e "$machine/$1.complete" ] || return 0
    need debootstrap debootstrap
    echo "Making a minimal Debian in .machine/$1"
    rm -rf "${machine:?}/$1"
    debootstrap --variant=minbase --include="$2" bookworm "$machine/$1" >"$machine/debootstrap.log"
    rm -f "$machine/$1"/var/cache/apt/archives/*.deb
    touch "$machine/$1.complete"
}

buildah() { command buildah --root "$machine/image/storage" --runroot "$machine/image/run" --storage-driver vfs "$@"; }

build_image() {  # The Dockerfile, on that Debian, as localhost/kmsplugin
    need buildah buildah
    debian base python3,python3-venv
    rm -rf "$machine/image"
    mkdir "$machine/image"
    local base bundle=/etc/ssl/certs/ca-certificates.crt
    base=$(buildah from scratch)
    buildah add --quiet "$base" "$machine/base" / >/dev/null
    buildah commit --quiet --rm "$base" base >/dev/null
    # pip inside the build trusts what this machine trusts.
    printf '[global]\ncert = %s\nquiet = 1\n' "$bundle" >"$machine/image/pip.conf"
    buildah build --isolation chroot --pull-never --format docker --build-arg BASE=localhost/base \
        -v "$bundle:$bundle:ro" -v "$machine/image/pip.conf:/etc/pip.conf:ro" -t kmsplugin .
}

next_release() {  # FILE: the package in dist/, under a higher version
    dpkg-deb --raw-extract dist/kmsplugin_*_amd64.deb "$machine/next"
    sed -i '/^Version:/s/$/.1/' "$machine/next/DEBIAN/control"
    dpkg-deb -Zgzip -z1 --build "$machine/next" "$1" >/dev/null
    rm -r "$machine/next"
}

#!/bin/bash
# Builds the Dockerfile with buildah on a local base, and gets a round trip from the running image.
set -euo pipefail
. "$(dirname "$0")/base.sh"

build_image
buildah inspect --type image --format '{{.Docker.Config.Healthcheck.Test}}' kmsplugin | grep -F 'kmsplugin status'

container=$(buildah from --pull-never kmsplugin)
state=$(mktemp -d)
trap 'rm -r "$state"' EXIT
install -d -o 65532 -g 65532 "$state/run" "$state/lib"
root=$(buildah mount "$container")
# buildah has no flag for a read-only root, so each folder of the image is mounted over itself.
mounts=()
for folder in etc home opt root tmp usr var; do mounts+=(-v "$root/$folder:/$folder:ro"); done
in_image() {
    buildah run --isolation chroot --cap-drop ALL --no-hosts "${mounts[@]}" -v "$state/run:/run/kmsplugin" \
        -v "$state/lib:/var/lib/kmsplugin:${keyring:-ro}" "$container" -- "$@"
}
in_image sh -ec '[ "$(id -u)" = 65532 ]; grep -qP "^CapEff:\t0+$" /proc/self/status
    if touch /tmp/x 2>/dev/null || command -v gcc cc || python -c "import kubernetes" 2>/dev/null; then exit 1; fi'
keyring=rw in_image kmsplugin key init

in_image sh -c 'echo $$ >/run/kmsplugin/pid; exec kmsplugin serve' &
daemon=$!
trap 'kill "$(cat "$state/run/pid")" 2>/dev/null || true; rm -r "$state"' EXIT
for _ in $(seq 100); do [ -S "$state/run/kms.sock" ] && break; sleep 0.2; done
in_image kmsplugin status
.venv/bin/python - "$state/run/kms.sock" <<'PYTHON'
import os, sys, grpc
from kmsplugin.daemon.address import SocketAddress
from kmsplugin.tool.client import DaemonClient
from kmsplugin.daemon.rpc import kms_pb2, kms_pb2_grpc
stub, dek = kms_pb2_grpc.KeyManagementServiceStub(grpc.insecure_channel(f"unix:{sys.argv[1]}")), os.urandom(32)
wrapped = stub.Encrypt(kms_pb2.EncryptRequest(plaintext=dek), timeout=10)
request = kms_pb2.DecryptRequest(ciphertext=wrapped.ciphertext, key_id=wrapped.key_id)
assert stub.Decrypt(request, timeout=10).plaintext == dek
DaemonClient(SocketAddress(sys.argv[1])).unwrap(wrapped)  # Through the keyring, not the cache.
PYTHON
kill "$(cat "$state/run/pid")"
wait "$daemon"
trap 'rm -r "$state"' EXIT
[ ! -e "$state/run/kms.sock" ]
echo "All checks passed."

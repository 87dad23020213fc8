#!/bin/bash
# Boots a kubeadm node with a TPM, in an emulated virtual machine with no network, and runs in-node.sh there.
# With RESUME=1, it keeps the last run's disk and goes on from the step that failed.
set -euo pipefail
. "$(dirname "$0")/base.sh"
need qemu-system-x86_64 qemu-system-x86
need mke2fs e2fsprogs
debian guest systemd-sysv,udev,dbus,kmod,iproute2,iptables,procps,conntrack,containerd,runc,linux-image-cloud-amd64,etcd-server,etcd-client,tpm2-tools,ca-certificates,libstdc++6

work=$machine/node tools=$PWD/.tools/conda/bin
payload=$work/payload
version=$("$tools/kubeadm" version -o short)

image() {  # NAME FOLDER COMMAND: an image of one layer, which needs no registry
    local folder=$work/pack
    mkdir "$folder"
    tar -C "$2" -cf "$folder/layer.tar" .
    printf '{"architecture": "amd64", "os": "linux", "config": {"Cmd": ["%s"], "Env": ["PATH=/bin"]},
        "rootfs": {"type": "layers", "diff_ids": ["sha256:%s"]}}' "$3" "$(sha256sum <"$folder/layer.tar" | cut -c -64)" \
        >"$folder/config.json"
    printf '[{"Config": "config.json", "RepoTags": ["localhost/%s"], "Layers": ["layer.tar"]}]' "$1" >"$folder/manifest.json"
    tar -C "$folder" -cf "$payload/images/${1%:*}.tar" manifest.json config.json layer.tar
    rm -r "$folder" "$2"
}

if [ -z "${RESUME:-}" ]; then
    rm -rf "$work"
    mkdir -p "$work"/{tpm,pause,apiserver/{bin,lib64}} "$payload/images"
    echo '#include <unistd.h>
        int main(void) { for (;;) pause(); }' | gcc -static -x c -o "$work/pause/pause" -
    image pause:1 "$work/pause" /pause
    cp "$tools/kube-apiserver" "$work/apiserver/bin"
    cp /lib64/ld-linux-x86-64.so.2 "$work/apiserver/lib64"
    image "kube-apiserver:${version/+/_}" "$work/apiserver" kube-apiserver

    cp -al "$machine/guest" "$work/root"
    cp "$tools"/{kubelet,kubeadm,kubectl} "$work/root/usr/local/bin"
    rm -f "$work"/root/etc/{hostname,hosts,fstab}
    echo cp-1 >"$work/root/etc/hostname"
    printf '127.0.0.1 localhost\n192.0.2.1 cp-1\n' >"$work/root/etc/hosts"
    echo '/dev/vdb /payload ext4 ro 0 0' >"$work/root/etc/fstab"
    cp tests/machine/guest/* "$work/root/etc/systemd/system"
    systemctl --quiet --root "$work/root" enable check.service address.service kubelet.service
    mke2fs -q -t ext4 -d "$work/root" "$work/disk" 12G >/dev/null
    rm -rf "$work/root"

    build_image >"$work/image.log" 2>&1 || { cat "$work/image.log"; exit 1; }
    buildah push --quiet kmsplugin "docker-archive:$payload/pod.tar:$(awk '$1 == "image:" {print $2}' deploy/static-pod.yaml)"
fi
cp -u "$tools"/{vault,kube-controller-manager} "$payload"
cp -r dist/kmsplugin_*_amd64.deb docs deploy README.md tests/machine/{in-node,new-clusters,follow}.sh "$payload"
next_release "$payload/next.deb"
rm -f "$work/payload.disk"
mke2fs -q -t ext4 -d "$payload" "$work/payload.disk" 3G >/dev/null

boot() {  # Runs the guest until it says that it is done, or asks for its power to be cut.
    : >"$work/said"
    rm -f "$work/tpm.sock"
    swtpm socket --tpm2 --tpmstate dir="$work/tpm" --ctrl type=unixio,path="$work/tpm.sock" &
    children=($!)
    until [ -S "$work/tpm.sock" ]; do sleep 0.1; done
    qemu-system-x86_64 -accel tcg,thread=multi -machine q35 -cpu max -smp 2 -m 4096 -nic none -display none -no-reboot \
        -kernel "$machine"/guest/boot/vmlinuz-* -initrd "$machine"/guest/boot/initrd.img-* \
        -append 'root=/dev/vda rw console=ttyS0 mitigations=off' \
        -drive file="$work/disk",format=raw,if=virtio -drive file="$work/payload.disk",format=raw,if=virtio,readonly=on \
        -chardev socket,id=t,path="$work/tpm.sock" -tpmdev emulator,id=t0,chardev=t -device tpm-tis,tpmdev=t0 \
        -serial file:"$work/console.log" -serial file:"$work/said" &
    children+=($!)
    tail -n +1 -f --pid "$!" "$work/said" &
    for _ in $(seq 3600); do
        if grep -q '^\(Cut the power\|All checks passed\|FAILED at\)' "$work/said" || ! kill -0 "${children[1]}"; then break; fi
        sleep 1
    done
    cut_power
    wait
}
cut_power() { kill -KILL "${children[1]}" "${children[0]}" || true; } 2>/dev/null
children=(0 0)
trap '[ "${children[0]}" = 0 ] || cut_power' EXIT

boot 2>/dev/null
if grep -q '^Cut the power' "$work/said"; then boot 2>/dev/null; fi
trap - EXIT
grep -q '^All checks passed' "$work/said"

#!/bin/bash
# Runs inside the virtual machine, at each boot. A step that has passed is not taken again.
set -Eeuo pipefail
. ./follow.sh
. ./new-clusters.sh
trap 'line="$LINENO: $BASH_COMMAND"; [ "$BASH_SUBSHELL" = 0 ] || exit 1
    for unit in kmsplugin kubelet; do journalctl -b -u $unit -n 8 --no-pager -o cat; done | cut -c -300
    tail -n 5 /var/log/pods/*/*/*.log | cut -c -300; sync; echo "FAILED at line $line"' ERR
export DEBIAN_FRONTEND=noninteractive HOME=/root
patience=150 pause=4
manifest=/etc/kubernetes/manifests/kube-apiserver.yaml version=$(kubeadm version -o short)

kube() { kubectl --kubeconfig /etc/kubernetes/super-admin.conf --request-timeout 20s "$@"; }
secret_reads() { [ "$(kube get secret one -o 'jsonpath={.data.value}' 2>/dev/null | base64 -d)" = the-content ]; }
stored() { ETCDCTL_API=3 etcdctl get /registry/secrets/default/one --print-value-only | tr -cd '[:print:]'; }
upgrade_would_change_nothing() {
    local difference
    difference=$(kubeadm upgrade diff "$version" --kubeconfig /etc/kubernetes/super-admin.conf 2>&1) || { echo "$difference"; false; }
    if grep '^[-+@]' <<<"$difference"; then false; fi
    echo "kubeadm upgrade diff is empty."
}

kubeadm_init() {  # CONFIG
    local config=$1
    phase() { kubeadm init phase "$@" --config "$config" >/dev/null; }
    phase certs all
    phase kubeconfig all
    phase control-plane all
    # Only the apiserver has an image. `kubeadm upgrade` reads the other two manifests as well.
    phase kubelet-start
    eventually 'kube get --raw /readyz 2>/dev/null'
    echo
    phase upload-config all
    phase mark-control-plane
    kube create secret generic one --from-literal value=the-content
}

a_bare_kubeadm_node() {
    printf 'version = 2\n[plugins."io.containerd.grpc.v1.cri"]\nsandbox_image = "localhost/pause:1"
        [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]\nruntime_type = "io.containerd.runc.v2"
        options = {SystemdCgroup = true}\n' >/etc/containerd/config.toml
    systemctl restart containerd
    for file in images/*; do ctr --namespace k8s.io images import "$file"; done
    cat >/root/kubeadm.yaml <<YAML
apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
localAPIEndpoint: {advertiseAddress: 192.0.2.1}
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: $version
imageRepository: localhost
encryptionAlgorithm: ECDSA-P256
etcd: {external: {endpoints: ["http://127.0.0.1:2379"]}}
YAML
    kubeadm_init /root/kubeadm.yaml
    [[ $(stored) == *the-content* ]]
    cp "$manifest" /root/manifest
    if command -v python3; then false; fi
}

the_three_commands() {
    block README.md "On a node" | head -n 3 >/root/commands
    cat /root/commands
    eval "$(sed -n 1p /root/commands | sed 's/#.*//') --yes" 2>&1 | tail -n 3
    if [ ! -e /var/lib/kmsplugin/keyring.json ]; then
        # --tpm needs a recovery key, which a real operator makes off the cluster.
        kmsplugin recovery-key /root/recovery.pem --json | sed -n 's/ *"public_key": \(".*"\),/recovery_public_key = \1/p' \
            >/etc/kmsplugin/config.toml
        eval "$(sed -n 2p /root/commands | sed 's/#.*//') --tpm"
    fi
    eval "$(sed -n 3p /root/commands)"
    grep -q kmsplugin-keyring-sealed /var/lib/kmsplugin/keyring.json
    [[ $(stored) == k8s:enc:kms:v2:kmsplugin:* && $(stored) != *the-content* ]]
    upgrade_would_change_nothing
}

kubeadm_makes_the_manifest_again() {
    # kubeadm leaves alone a manifest that equals its own, so this one gets a flag that only an upgrade takes away.
    sed -i 's/^    - --allow-privileged=true$/&\n    - --audit-log-maxage=7/' "$manifest"
    eventually 'kube get pod -n kube-system kube-apiserver-cp-1 -o yaml 2>/dev/null | grep -q audit-log-maxage && secret_reads'
    kubeadm upgrade node phase control-plane --etcd-upgrade=false --certificate-renewal=false \
        --kubeconfig /etc/kubernetes/super-admin.conf 2>&1 | tail -n 12 | cut -c -200
    if grep audit-log-maxage "$manifest"; then false; fi
    eventually secret_reads
    patience=15 eventually 'kmsplugin check >/root/said 2>&1' || { cat /root/said; false; }
    tail -n 1 /root/said
}

a_secret_after_a_hard_reset() {
    if [ ! -e /root/boot ]; then
        cat /proc/sys/kernel/random/boot_id >/root/boot
        sync /root/boot /root
        echo "Cut the power."
        sleep infinity
    fi
    [ "$(cat /root/boot)" != "$(cat /proc/sys/kernel/random/boot_id)" ]
    eventually secret_reads
    echo "Read the Secret $(cut -d . -f 1 /proc/uptime) s after the reset."
    [ "$(show ActiveEnterTimestampMonotonic)" -lt "$(systemctl show --value -p ExecMainStartTimestampMonotonic kubelet)" ]
}

an_upgrade() {
    local before
    before=$(show MainPID)
    apt-get install --yes --reinstall ./next.deb 2>&1 | grep kmsplugin
    [ "$(show MainPID)" != "$before" ]
    secret_reads
    if apt-get remove --yes kmsplugin >/root/said 2>&1; then false; fi
    grep 'run `kmsplugin disable` first' /root/said
    systemctl --quiet is-active kmsplugin
}

the_timers_rotation() {
    mkdir -p /etc/systemd/system/kmsplugin-rotate.service.d
    printf '[Service]\nEnvironment=ROTATE_AFTER=1s\n' >/etc/systemd/system/kmsplugin-rotate.service.d/now.conf
    systemctl daemon-reload
    [ "$(systemctl is-enabled kmsplugin-rotate.timer)" = disabled ]
    systemctl start kmsplugin-rotate.service || { journalctl -u kmsplugin-rotate -o cat; false; }
    journalctl -t kmsplugin-rotate -o cat | tail -n 1
    [[ $(stored) == *local:v2:* ]]
}

the_static_pod_under_the_kubelet() {
    ctr --namespace k8s.io images list | grep localhost/kmsplugin >/dev/null || ctr --namespace k8s.io images import pod.tar
    systemctl --quiet disable --now kmsplugin
    follow container.md "The pod"
    chown -R 65532:65532 /var/lib/kmsplugin
    cp -r deploy docs /root
    (cd /root && follow container.md "With a TPM")
    eventually 'pgrep -u 65532 -f "kmsplugin serve" >/dev/null && [ -S /run/kmsplugin/kms.sock ]'
    patience=15 eventually 'kmsplugin check >/root/said 2>&1' || { cat /root/said; false; }
    tail -n 1 /root/said
    # Only the first container has a log, if the probe has never had it restarted.
    [ "$(ls "$(ls -dt /var/log/pods/*kmsplugin*/kmsplugin | head -n 1)")" = 0.log ]
}

the_way_back() {
    eventually secret_reads  # A resumed run has only just booted.
    eventually 'kmsplugin status >/dev/null 2>&1'
    local pod_daemon
    pod_daemon=$(pgrep -o -u 65532 -f "kmsplugin serve")
    kmsplugin disable
    secret_reads
    # The pod's probe has had time to fail three times by now, on a busy node, and the daemon is still the same.
    eventually "[ \$(ps -o etimes= -p $pod_daemon) -gt 420 ]"
    [[ $(stored) == *the-content* ]]
    cmp "$manifest" /root/manifest
    upgrade_would_change_nothing
    apt-get purge --yes kmsplugin 2>&1 | grep '^kmsplugin:'
    [ ! -e /usr/bin/kmsplugin ]
    [ -s /var/lib/kmsplugin/keyring.json ]
}

mkdir -p /root/passed
for step in a_bare_kubeadm_node the_three_commands kubeadm_makes_the_manifest_again a_secret_after_a_hard_reset \
    an_upgrade the_timers_rotation the_static_pod_under_the_kubelet the_way_back a_new_cluster_by_kubeadm \
    a_hosted_apiserver_with_a_sidecar; do
    [ ! -e "/root/passed/$step" ] || continue
    echo "== ${step//_/ }"
    SECONDS=0
    "$step"
    echo "== ${step//_/ }: passed in $SECONDS s"
    touch "/root/passed/$step"
    sync /root/passed
done
echo "All checks passed."

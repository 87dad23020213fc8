# Sourced by in-node.sh: the examples for a new cluster, each by the commands of its page.

never_in_plaintext() {  # FOLDER: an etcd's, whose log has every value that was ever written
    grep -rqa k8s:enc:kms:v2:kmsplugin "$1/member/wal"
    if grep -rla -e the-content -e 0123456789abcdef "$1"; then false; fi
    echo "No file of etcd has a Secret in plaintext."
}

a_new_cluster_by_kubeadm() {
    systemctl stop kubelet etcd
    for task in $(ctr --namespace k8s.io tasks list --quiet); do ctr --namespace k8s.io tasks kill --signal KILL "$task" || true; done
    rm -rf /etc/kubernetes/{manifests/*,enc} /var/lib/etcd/* /var/lib/kmsplugin /etc/kmsplugin /etc/tmpfiles.d/kmsplugin.conf /run/kmsplugin
    systemctl start etcd
    apt-get install --yes --reinstall ./kmsplugin_*.deb >/dev/null 2>&1
    kmsplugin key init --force >/dev/null  # The last cluster's admin.conf is still here.
    follow kubeadm.md "A new cluster"
    # This machine's own settings are the last lines of a ClusterConfiguration, so the example's can follow them.
    { cat /root/kubeadm.yaml; grep -v '^\(apiVersion\|kind\):' deploy/new-cluster/kubeadm.yaml; } >/root/new.yaml
    kubeadm_init /root/new.yaml
    kubeadm token create abcdef.0123456789abcdef --kubeconfig /etc/kubernetes/super-admin.conf >/dev/null
    patience=15 eventually 'kmsplugin check >/root/said 2>&1' || { cat /root/said; false; }
    tail -n 1 /root/said
    never_in_plaintext /var/lib/etcd/default
    upgrade_would_change_nothing
}

start_vault() {
    export VAULT_ADDR=http://127.0.0.1:8200 VAULT_TOKEN=root
    systemd-run --quiet --setenv HOME=/root /payload/vault server -dev -dev-root-token-id=root
    eventually 'vault secrets list >/dev/null 2>&1'
    follow vault.md "Set it up" >/dev/null
    vault write auth/approle/role/operator token_policies=kmsplugin-operator >/dev/null
    for pair in kmsplugin: operator:operator-; do
        vault read -field=role_id "auth/approle/role/${pair%:*}/role-id" >"${pair#*:}role-id"
        vault write -f -field=secret_id "auth/approle/role/${pair%:*}/secret-id" >"${pair#*:}secret-id"
    done
    sed -i "s,https://vault.example.com:8200,$VAULT_ADDR," deploy/sidecar/config.toml
}

start_the_hosted_clusters_etcd() {
    grep -q etcd /etc/hosts || echo '127.0.0.2 etcd kube-apiserver' >>/etc/hosts
    { sed '/^etcd:/d' /root/kubeadm.yaml; cat; } >kubeadm.yaml <<YAML
certificatesDir: $PWD/pki
etcd: {local: {serverCertSANs: [etcd]}}
controlPlaneEndpoint: kube-apiserver:8443
YAML
    kubeadm init phase certs all --config kubeadm.yaml >/dev/null
    kubeadm init phase kubeconfig super-admin --config kubeadm.yaml --kubeconfig-dir . >/dev/null 2>&1
    mv super-admin.conf kubeconfig
    systemd-run --quiet --same-dir etcd --data-dir etcd --listen-peer-urls http://127.0.0.2:2380 --client-cert-auth \
        --{listen,advertise}-client-urls=https://127.0.0.2:2379 --trusted-ca-file pki/etcd/ca.crt \
        --cert-file pki/etcd/server.crt --key-file pki/etcd/server.key
    kubectl create secret generic pki --from-file pki --from-file etcd-ca.crt=pki/etcd/ca.crt
}

a_hosted_apiserver_with_a_sidecar() {
    export PATH=$PATH:/payload KUBECONFIG=/etc/kubernetes/super-admin.conf
    eventually secret_reads
    # A resumed run begins again.
    kubectl delete deployment,replicaset,cronjob,job,pod,configmap,secret --wait=false --field-selector metadata.name!=one >/dev/null
    rm -rf /root/hosted
    mkdir /root/hosted
    cp -r deploy docs /root/hosted
    cd /root/hosted
    start_vault
    start_the_hosted_clusters_etcd
    systemd-run --quiet /payload/kube-controller-manager --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port=0 \
        --controllers deployment,replicaset,job,serviceaccount
    # This node has no scheduler, no pod network and no default route.
    sed -i "s/^\( *\)automountServiceAccountToken: false/&\n\1hostNetwork: true\n\1nodeName: cp-1/; s/90d/1s/
        s/^\( *\)- --secure-port=8443/&\n\1- --advertise-address=192.0.2.1/
        s/kube-apiserver:v[0-9.]*/kube-apiserver:${version/+/_}/" deploy/sidecar/*.yaml
    follow sidecar.md "A new cluster"
    hosted() { kubectl --kubeconfig kubeconfig --request-timeout 20s "$@"; }
    eventually '{ hosted get --raw /readyz && hosted get namespace default; } >/dev/null 2>&1'
    hosted create secret generic one --from-literal value=the-content
    follow sidecar.md "Rotate"
    kubectl create job now --from cronjob/kmsplugin-rotate
    patience=200 eventually 'kubectl get pod -l job-name=now | grep -q "Completed\|Error"'
    tail -n 12 "$(ls -t /var/log/pods/default_now-*/rotate/0.log | head -n 1)" | cut -d ' ' -f 4-
    kubectl wait job now --for condition=Complete --timeout 3m
    ETCDCTL_API=3 etcdctl --endpoints https://etcd:2379 --cacert pki/etcd/ca.crt --cert pki/apiserver-etcd-client.crt \
        --key pki/apiserver-etcd-client.key get /registry/secrets/default/one | grep -qa vault:kubernetes:v2:
    [ "$(hosted get secret one -o 'jsonpath={.data.value}' | base64 -d)" = the-content ]
    never_in_plaintext etcd
}

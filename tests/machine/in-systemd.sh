#!/bin/bash
# Runs inside the container: the docs' own steps, then what an operator relies on.
set -euo pipefail
trap 'echo "FAILED at line $LINENO: $BASH_COMMAND"; journalctl -u kmsplugin --no-pager -o cat | tail -n 30' ERR

. ./follow.sh
export DEBIAN_FRONTEND=noninteractive HOME=/root LC_ALL=C.UTF-8
echo 'APT::Get::Assume-Yes "true"; quiet "2";' >/etc/apt/apt.conf.d/99test
key_id() { kmsplugin status 2>/dev/null | awk '/^key id/ {print $3}'; }
program() { tr '\0' ' ' <"/proc/$(show MainPID)/cmdline"; }

echo "== the package takes over from the released instructions"
(cd /released && for step in "With pip" "2. Make a key"; do follow install.md "$step"; done)
systemctl enable --now kmsplugin
first=$(key_id)
follow install.md "1. Install" 2>&1 | tee /root/said
# It names each unit that is not its own release's, for the operator to remove.
{ grep -oP "\S+(?= is not this release's)" /root/said || true; } | xargs -r rm
systemctl daemon-reload
[[ $(program) == /usr/lib/kmsplugin/* && $(key_id) == "$first" && $(show FragmentPath) == */lib/systemd/* ]]
systemctl list-dependencies --reverse --plain kmsplugin | grep multi-user.target
[ "$(systemctl is-enabled kmsplugin-rotate.timer)" = disabled ]
rm -r /opt/kmsplugin
[ "$(env _KMSPLUGIN_COMPLETE=bash_complete COMP_WORDS='kmsplugin ena' COMP_CWORD=1 kmsplugin)" = plain,enable ]
pid=$(show MainPID)
[ "$(stat -c '%U %a' /run/kmsplugin/kms.sock)" = "kmsplugin 600" ]
grep -qP '^CapEff:\t0+$' "/proc/$pid/status"
grep -qP '^Seccomp:\t2$' "/proc/$pid/status"
systemd-analyze security --threshold=15 kmsplugin | tail -n 1

echo "== a rotation by root"
kmsplugin key rotate
[[ $(key_id) == local:v2:* ]]
[ "$(stat -c '%U %a' /var/lib/kmsplugin/keyring.json)" = "kmsplugin 600" ]

echo "== a reload"
printf 'key_hierarchy = true\nsocket_group = "kmsplugin"\nmetrics_address = "127.0.0.1:9464"\n' >/etc/kmsplugin/config.toml
systemctl reload kmsplugin
eventually '[[ $(key_id) == *+h ]]'
[ "$(show MainPID)" = "$pid" ]
show StatusText

echo "== a daemon that is held up for a minute keeps its memory"
folder=$(stat -c %i /run/kmsplugin)
systemctl restart kmsplugin  # Until now it has run under the released unit's watchdog.
pid=$(show MainPID)
kill -STOP "$pid"
sleep 60
kill -CONT "$pid"
eventually 'kmsplugin status >/dev/null'
[ "$(show MainPID)" = "$pid" ]

echo "== the watchdog, made shorter, restarts a frozen daemon"
install -D -m 644 <(printf '[Service]\nWatchdogSec=12\n') /run/systemd/system/kmsplugin.service.d/short.conf
systemctl daemon-reload
systemctl restart kmsplugin
kill -STOP "$(show MainPID)"
eventually '[ "$(show NRestarts)" = 1 ] && [ "$(show SubState)" = running ]'
journalctl -u kmsplugin -o cat | grep 'Watchdog timeout'
[[ $(key_id) == local:v2:*+h ]]
[ "$(stat -c %a /run/kmsplugin/kms.sock)" = 660 ]

echo "== a healthy daemon outlasts the watchdog"
sleep 15
[ "$(show NRestarts)" = 1 ]
rm -r /run/systemd/system/kmsplugin.service.d
systemctl daemon-reload

echo "== it starts with its backend down"
chmod 000 /var/lib/kmsplugin/keyring.json
systemctl restart kmsplugin
show StatusText | grep '^failed.*Permission denied'
chmod 600 /var/lib/kmsplugin/keyring.json
eventually 'kmsplugin status >/dev/null'

echo "== an upgrade in an outage leaves the daemon running"
pid=$(show MainPID)
mv /var/lib/kmsplugin/keyring.json /root
apt-get install ./next.deb 2>&1 | grep 'NOT restarted'
[ "$(show MainPID)" = "$pid" ]
mv /root/keyring.json /var/lib/kmsplugin
eventually 'kmsplugin status | grep "^state *ok"'

echo "== it trusts the node's CAs"
openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1 \
    -keyout /root/tls.key -out /root/tls.crt 2>/dev/null
openssl s_server -quiet -www -accept 127.0.0.1:8200 -key /root/tls.key -cert /root/tls.crt >/dev/null 2>&1 &
printf '[[backend]]\ntype = "vault"\naddress = "https://127.0.0.1:8200"\nkey = "k"\nauth = { method = "agent" }\n' >/root/vault.toml
cause() { kmsplugin key list --config /root/vault.toml 2>&1 || true; }
eventually 'cause | grep "untrusted certificate"'
cp /root/tls.crt /usr/local/share/ca-certificates
update-ca-certificates >/dev/null
cause | grep -v 'certificate\|cannot reach'
kill $!

(cd /usr/share/doc/kmsplugin && follow pkcs11.md "Try it with SoftHSM")
[[ $(key_id) == pkcs11:kek:v1:* ]]
pid=$(show MainPID)
apt-get install --reinstall ./next.deb 2>&1 | grep 'restarted the daemon'
[[ $(show MainPID) != "$pid" && $(key_id) == pkcs11:kek:v1:* ]]

echo "== a clean stop"
systemctl stop kmsplugin
[ "$(show Result) $(show ExecMainStatus)" = "success 0" ]
[ -z "$(ls /run/kmsplugin)" ]
[ "$(stat -c %i /run/kmsplugin)" = "$folder" ]
journalctl _SYSTEMD_UNIT=kmsplugin.service -o cat | python3 -c 'import json, sys
print(len([json.loads(line) for line in sys.stdin]), "log lines, all JSON")'

follow install.md "Remove"
[[ ! -e /usr/lib/kmsplugin && ! -L /usr/local/bin/kmsplugin && -s /var/lib/kmsplugin/keyring.json ]]
rm -r /etc/kmsplugin/config.toml /etc/systemd/system/kmsplugin.service.d
serves() {
    hash -r
    systemctl enable --quiet --now kmsplugin
    eventually '[[ $(key_id) == local:v2:* ]]'
}

follow install.md "With pip"
serves
follow install.md "Remove a pip install"
[ ! -e /opt/kmsplugin ]

echo "== the .rpm"
rpm --install --nodeps kmsplugin-*.rpm
serves
rpm --erase kmsplugin
[[ ! -e /usr/lib/kmsplugin && $(show ActiveState) == inactive && -s /var/lib/kmsplugin/keyring.json ]]

echo "== Ansible installs the package, and makes a key"
rm -r /var/lib/kmsplugin /etc/kmsplugin
python3 -m venv /root/ansible
/root/ansible/bin/pip install ansible-core
printf '[control_plane]\ncp-1 ansible_connection=local ansible_python_interpreter=/usr/bin/python3\n' >/root/hosts
echo 'key_hierarchy = true' >/root/config.toml
play() {
    /root/ansible/bin/ansible-playbook -i /root/hosts deploy/ansible/enable.yaml --tags install,keyring \
        -e kmsplugin_package="$(echo "$PWD"/kmsplugin_*.deb)" -e kmsplugin_config=/root/config.toml >/root/said 2>&1 || { cat /root/said; false; }
}
play
grep 'changed=[1-9]' /root/said
play
grep 'changed=0' /root/said
systemctl start kmsplugin
eventually '[[ $(key_id) == local:v1:*+h+r* ]]'
echo "All checks passed."

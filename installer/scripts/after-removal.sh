if [ -d /run/systemd/system ]; then systemctl daemon-reload; fi
for link in /usr/local/bin/kmsplugin /opt/kmsplugin/bin/kmsplugin; do
    if [ "$(readlink "$link")" = /usr/bin/kmsplugin ]; then rm "$link"; fi
done
echo "kmsplugin: /etc/kmsplugin and /var/lib/kmsplugin stay. Keep the keys for as long as you keep etcd backups."

booted() { [ -d /run/systemd/system ]; }

# Take over from an install with pip. A file that is not this release's may have been edited, so it stays, and still hides the package's own.
enabled=''
for file in /etc/sysusers.d/kmsplugin.conf /etc/systemd/system/kmsplugin.service \
    /etc/systemd/system/kmsplugin-rotate.service /etc/systemd/system/kmsplugin-rotate.timer \
    /etc/systemd/system/kmsplugin-check.service /etc/systemd/system/kmsplugin-check.timer; do
    [ -f "$file" ] || continue
    if grep -qxF "$(sha256sum <"$file" | cut -d ' ' -f 1)" /usr/lib/kmsplugin/known-units.sha256; then
        if [ "$(systemctl is-enabled "${file##*/}" 2>/dev/null)" = enabled ]; then enabled="$enabled ${file##*/}"; fi
        rm "$file"
    else
        echo "kmsplugin: $file is not this release's, and stays in force. Move any changes of yours to a drop-in, and remove it."
    fi
done
if [ -f /opt/kmsplugin/bin/kmsplugin ] && [ ! -L /opt/kmsplugin/bin/kmsplugin ]; then
    # The old daemon may run on from the rest of that folder, and scripts may name this path.
    ln -sf /usr/bin/kmsplugin /opt/kmsplugin/bin/kmsplugin
    echo "kmsplugin: took over from /opt/kmsplugin. Remove that folder once the daemon has restarted and nothing names it."
fi
if [ "$(readlink /usr/local/bin/kmsplugin)" = /opt/kmsplugin/bin/kmsplugin ]; then
    ln -sf /usr/bin/kmsplugin /usr/local/bin/kmsplugin
fi

systemd-sysusers /usr/lib/sysusers.d/kmsplugin.conf
# Folders that exist keep their owner, which may be a static pod's user.
[ -e /etc/kmsplugin ] || install -d -o root -g kmsplugin -m 750 /etc/kmsplugin
[ -e /var/lib/kmsplugin ] || install -d -o kmsplugin -g kmsplugin -m 700 /var/lib/kmsplugin

if booted; then systemctl daemon-reload; fi
for unit in $enabled; do systemctl --quiet reenable "$unit"; done
if booted && systemctl --quiet is-active kmsplugin.service; then
    # A restart empties the memory that carries the cluster through an outage.
    if /usr/bin/kmsplugin package may-restart; then
        systemctl restart kmsplugin.service
        echo "kmsplugin: restarted the daemon."
    else
        echo "kmsplugin: the daemon was NOT restarted, and runs the old version from memory."
        echo "kmsplugin: once \`kmsplugin doctor\` finds nothing else, run \`systemctl restart kmsplugin\`."
    fi
fi

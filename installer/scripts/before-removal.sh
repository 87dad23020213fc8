if ! /usr/bin/kmsplugin package may-remove; then
    echo "kmsplugin: not removed, since the cluster could be left unable to read its Secrets." >&2
    exit 1
fi
if [ -d /run/systemd/system ]; then
    systemctl --quiet disable --now kmsplugin-rotate.timer kmsplugin-check.timer kmsplugin.service
fi

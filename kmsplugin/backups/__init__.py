"""What the `snapshot` commands make of a backup. They need no etcd, apiserver or daemon."""

"""Reading backups. None of this needs etcd, an apiserver or the daemon."""

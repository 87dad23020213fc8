"""`scrub`: has etcd drop old values from its database, and searches its files for any that are left."""

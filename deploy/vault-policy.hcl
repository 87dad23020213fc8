# The daemon's policy, for the key "kubernetes" in the mount "transit".
# With key_hierarchy = true, the daemon also needs vault-hierarchy-policy.hcl.
#   vault policy write kmsplugin deploy/vault-policy.hcl

path "transit/keys/kubernetes" {
  capabilities = ["read"]
}

# Never add "create": with it, encrypting to a deleted key would make a new one.
path "transit/encrypt/kubernetes" {
  capabilities = ["update"]
}

path "transit/decrypt/kubernetes" {
  capabilities = ["update"]
}

path "auth/token/lookup-self" {
  capabilities = ["read"]
}

path "auth/token/renew-self" {
  capabilities = ["update"]
}

# The daemon revokes a token that it logged in for, once it is done with it.
path "auth/token/revoke-self" {
  capabilities = ["update"]
}

# Shows that the token cannot make a key, which saves each Encrypt a request; and lets `kmsplugin doctor` see
# whether it may do too much.
path "sys/capabilities-self" {
  capabilities = ["update"]
}

# For an AppRole, here "kmsplugin" in the mount "approle". Lets the daemon prove that it could log in again without
# spending a use of its secret id, and warn before that expires.
path "auth/approle/role/kmsplugin/secret-id/lookup" {
  capabilities = ["update"]
}

# For the token that an operator passes with --token-file. It can neither decrypt nor delete.
#   vault policy write kmsplugin-operator deploy/vault-operator-policy.hcl

# kmsplugin key init, key list
path "transit/keys/kubernetes" {
  capabilities = ["read", "create", "update"]
}

# kmsplugin key rotate, rotate-keys
path "transit/keys/kubernetes/rotate" {
  capabilities = ["update"]
}

# kmsplugin key retire. The list keeps the token from making the key exportable or deletable.
path "transit/keys/kubernetes/config" {
  capabilities = ["update"]
  allowed_parameters = {
    "min_decryption_version" = []
    "min_encryption_version" = []
  }
}

# Lets the timer and --dry-run prove that they could rotate.
path "sys/capabilities-self" {
  capabilities = ["update"]
}

path "sys/internal/ui/resultant-acl" {
  capabilities = ["read"]
}

# With operator_auth, a command revokes the token that it logged in for, once Vault confirms that it is that one.
# It never revokes one from --token-file.
path "auth/token/lookup-self" {
  capabilities = ["read"]
}

path "auth/token/revoke-self" {
  capabilities = ["update"]
}

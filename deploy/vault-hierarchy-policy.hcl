# Only for a daemon with key_hierarchy = true, beside vault-policy.hcl.
#   vault policy write kmsplugin-hierarchy deploy/vault-hierarchy-policy.hcl
#
# One call with this right gives a key that opens all that is ever written with the hierarchy under that version of
# the transit key. Revoking the token does not take it back: revoke and rotate.

path "transit/hmac/kubernetes" {
  capabilities = ["update"]
}

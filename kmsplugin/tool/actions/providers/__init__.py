"""`enable` and `disable`: a rollout that changes the apiserver's providers.

`inspection` looks at the cluster, `steps` chooses what to do, `files` writes, and `change` ties them together.
"""

"""`enable` and `disable`: a rollout that changes the apiserver's providers.

`inspection` looks at the cluster, `steps` chooses what to do, and `change` does it, through `files` for what is
written, `apiserver` for what is waited for, and `defragment` at the end.
"""

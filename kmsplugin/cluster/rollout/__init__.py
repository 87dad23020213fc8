"""`enable` and `disable`. `view` looks, `steps` chooses with the judge, and `runner` acts and waits.

Nothing records how far a rollout has come. Each run reads that from the files and the cluster, so any run can go on.
"""

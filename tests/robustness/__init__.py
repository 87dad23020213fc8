"""Random commands and faults on three real nodes, which try to lose a Secret. `make test-robustness` runs this."""

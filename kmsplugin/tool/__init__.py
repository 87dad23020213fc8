"""The operator's commands. They may import the daemon's modules, and the daemon imports none of theirs."""

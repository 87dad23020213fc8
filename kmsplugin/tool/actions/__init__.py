"""The commands that change a cluster. Each surveys it, asks the rules in `checks`, and only then acts."""

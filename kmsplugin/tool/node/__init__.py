"""This control-plane node: how its apiserver is set up, and which process it is."""

"""Gathering facts about a node and its cluster, and the pure rules that judge them."""

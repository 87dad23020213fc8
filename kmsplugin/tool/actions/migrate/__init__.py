"""`migrate`: gives the daemon another config in stages, and moves every object under its first backend."""

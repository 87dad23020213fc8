"""The offline recovery key: its file, its shares, and the backend that reads with it."""

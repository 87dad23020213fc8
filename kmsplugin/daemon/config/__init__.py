"""The daemon's settings: `schema` says what they are, and `load` reads them."""

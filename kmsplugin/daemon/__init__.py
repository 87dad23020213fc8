"""Everything that `kmsplugin serve` loads, and nothing else. docs/architecture.md gives an order to read it in."""

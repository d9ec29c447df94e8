"""The built-in decoders, the table that describes them, and the adapter for custom decoders."""

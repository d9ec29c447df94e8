"""A local web page on which several models suggest words while the user types."""

"""`thrifty`: each version of a class reaches each peer about once."""

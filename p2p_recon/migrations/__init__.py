"""All that knows an older stored format, or the defaults that a stored run began with."""

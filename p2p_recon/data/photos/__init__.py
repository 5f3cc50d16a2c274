"""These modules read a user's own images: class folders, a zip, or a table of paths and labels."""

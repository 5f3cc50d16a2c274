"""A node: one peer on a real device, with its folder, its links and its record."""

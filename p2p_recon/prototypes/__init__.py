"""Class means: how they merge, and how they classify."""

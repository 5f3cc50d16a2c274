"""This package says who is linked to whom, and what a link does to a message."""

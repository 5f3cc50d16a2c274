"""Who is linked to whom, and what a link does to a message."""

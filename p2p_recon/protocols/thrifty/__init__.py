"""`thrifty`: the least regret for the bytes. docs/thrifty.md explains it."""

"""Links over real sockets, between nodes that share a key."""

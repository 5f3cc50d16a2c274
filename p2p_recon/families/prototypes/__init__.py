"""Class means that clients gossip, and the heads that classify with them."""

"""How one client's model is built and trained."""

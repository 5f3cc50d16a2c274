"""What every layer may use, and which knows nothing of gossip."""

"""Gossip SGD: any torch model, trained when its protocol says so."""

"""Gossip SGD: protocols that have a learner train, and average its weights with others'."""

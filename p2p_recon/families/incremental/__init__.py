"""The gradient baselines of Federated Reconnaissance, which meet new classes at each mission."""

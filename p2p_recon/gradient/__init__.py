"""The baselines that learn by gradient steps. They are peers, like the protocols."""

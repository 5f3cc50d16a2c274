# From one model to one a domain, where two of the domains are alike.
base: office31
axes:
  learner.lambda: [0, 0.2, 0.5, 0.8, 1]
  learner.name: [pfeddil, domain-prototypes]
  evaluation.every_round: [60]
seeds: 3

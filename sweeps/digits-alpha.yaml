# From clients with a few classes each to clients that are all alike.
base: digits
axes:
  missions.alpha: [0.1, 1, 10]
  learner.name: [pfeddil, fedavg, domain-prototypes]
  evaluation.every_round: [15]
seeds: 3

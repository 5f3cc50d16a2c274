# From one model to one a domain.
base: digits
axes:
  learner.lambda: [0, 0.2, 0.5, 0.8, 1]
  evaluation.every_round: [15]
seeds: 3

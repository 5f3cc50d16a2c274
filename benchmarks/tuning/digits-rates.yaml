# The first step of tuning: the same rates for every method, judged on held-out training examples.
base: digits
axes:
  data.validation: [10%]
  evaluation.every_round: [15]
  learner:
    - {name: fedcil, strength: 1}
    - {name: pfeddil, strength: 0.01}
    - {name: fedprox, strength: 0.1}
    - {name: dann, strength: 0.1}
    - {name: fedavg}
    - {name: source-only}
    - {name: sharing}
    - {name: disjoint}
  learner.learning_rate: [0.003, 0.01, 0.03, 0.1]
seeds: [100]

# The first step of tuning: the same rates for every method, judged on held-out training examples.
base: office31
axes:
  data.validation: [20%]
  evaluation.every_round: [60]
  learner:
    - {name: fedcil, strength: 1}
    - {name: pfeddil, strength: 0.01}
    - {name: fedprox, strength: 0.1}
    - {name: dann, strength: 0.1}
    - {name: fedavg}
    - {name: source-only}
    - {name: sharing}
    - {name: disjoint}
  learner.learning_rate: [0.01, 0.03, 0.1, 0.3]
seeds: [100]

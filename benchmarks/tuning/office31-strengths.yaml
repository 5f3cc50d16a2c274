# The second step: at each method's best rate, a tenth and ten times the first step's strength.
base: office31
axes:
  data.validation: [20%]
  evaluation.every_round: [60]
  learner:
    - {name: fedcil, learning_rate: 0.1, strength: 0.1}
    - {name: fedcil, learning_rate: 0.1, strength: 10}
    - {name: pfeddil, learning_rate: 0.1, strength: 0.001}
    - {name: pfeddil, learning_rate: 0.1, strength: 0.1}
    - {name: fedprox, learning_rate: 0.1, strength: 0.01}
    - {name: fedprox, learning_rate: 0.1, strength: 1}
    - {name: dann, learning_rate: 0.1, strength: 0.01}
    - {name: dann, learning_rate: 0.1, strength: 1}
seeds: [100]

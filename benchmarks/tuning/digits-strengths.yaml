# The second step: at each method's best rate, a tenth and ten times the first step's strength.
base: digits
axes:
  data.validation: [10%]
  evaluation.every_round: [15]
  learner:
    - {name: fedcil, learning_rate: 0.01, strength: 0.1}
    - {name: fedcil, learning_rate: 0.01, strength: 10}
    - {name: pfeddil, learning_rate: 0.03, strength: 0.001}
    - {name: pfeddil, learning_rate: 0.03, strength: 0.1}
    - {name: fedprox, learning_rate: 0.01, strength: 0.01}
    - {name: fedprox, learning_rate: 0.01, strength: 1}
    - {name: dann, learning_rate: 0.01, strength: 0.01}
    - {name: dann, learning_rate: 0.01, strength: 1}
seeds: [100]

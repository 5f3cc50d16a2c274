# One client meets 600 Omniglot characters, one a second, and is tested on all that it has seen.
# The pretraining was tuned on held-out base classes. Two CPU cores are enough.
data: {source: omniglot, field_classes: 600}
backbone:
  name: conv4
  pretraining:
    episodes: 6000
    classes: 60
    max_shots: 2
    augment: drawings
    dropout: 0
    learning_rate: 0.01
    schedule: cosine
clients: {count: 1}
missions: {mode: rounds, classes: 1, examples: 15, every: 1s}
gossip: {protocol: isolated}
evaluation: {base: false, every_round: 10}
runtime: {engine: ray}

# The same benchmark and the same conv4, peer to peer, with better pretraining and a better head.
# Both were tuned on held-out base classes. Two CPU cores are enough.
data: {source: mini-imagenet}
backbone:
  name: conv4
  pretraining:
    loss: classification
    episodes: 12000
    batch: 32
    augment: photos
    crop: 56
    dropout: 0
    optimiser: sgd
    learning_rate: 0.05
    weight_decay: 0.0005
    schedule: cosine
head: shared-covariance
clients: {count: 5}
missions: {mode: rounds, classes: 5, examples: 30, every: 10min}
topology: {generator: ring}
network: {bandwidth: 100Mbit/s}
gossip: {protocol: ledger}
evaluation: {cross_entropy: true}
runtime: {engine: ray}

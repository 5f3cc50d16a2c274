# Federated iCaRL on the benchmark, with the paper's settings, which need a GPU.
# The model starts from 200 epochs on the base classes, at a tenth of the rate after every 50.
data: {source: mini-imagenet}
backbone:
  name: conv4
  pretraining:
    loss: classification
    episodes: 78000
    batch: 64
    dropout: 0
    optimiser: sgd
    learning_rate: 0.01
    weight_decay: 0.01
    schedule: tenths
    halve_every: 19500
learner: {name: icarl}
clients: {count: 5}
missions: {mode: rounds, classes: 5, examples: 30, every: 10min}
network: {bandwidth: 100Mbit/s}
evaluation: {cross_entropy: true}
runtime: {engine: ray}

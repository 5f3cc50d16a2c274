# The single-client curve of Federated Reconnaissance on Omniglot: 600 classes, one at a time.
# This much pretraining needs a GPU; docs/paper.md gives the shorter command for a CPU.
base:
  data: {source: omniglot, field_classes: 600}
  backbone: {pretraining: {episodes: 30000}}
  clients: {count: 1}
  missions: {mode: rounds, classes: 1, examples: 15, every: 1s}
  gossip: {protocol: isolated}
  evaluation: {base: false, every_round: 10}
axes:
  method:
    prototypes:
      backbone.pretraining: {classes: 5, min_shots: 5, max_shots: 50}
    OML:
      learner: {name: oml, learning_rate: 0.001}
      backbone: &wide
        last_channels: 1024
        pretraining:
          {classes: 20, min_shots: 3, max_shots: 3, dropout: 0, learning_rate: 0.002, schedule: cosine}
    prototypes, wide:  # OML's network and episodes, with the prototypical loss.
      backbone: *wide
seeds: 5

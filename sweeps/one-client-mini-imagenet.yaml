# The single-client curve of Federated Reconnaissance on mini-ImageNet: its 20 test classes, one at
# a time. This much pretraining needs a GPU; docs/paper.md gives the shorter command for a CPU.
base:
  data: {source: mini-imagenet, split: standard, field_examples: 30, test_examples: 30}
  backbone: {pretraining: {episodes: 30000}}
  clients: {count: 1}
  missions: {mode: rounds, classes: 1, examples: 30, every: 1s}
  gossip: {protocol: isolated}
  evaluation: {base: false}
axes:
  method:
    prototypes:
      backbone.pretraining: {classes: 5, min_shots: 5, max_shots: 50}
    OML:
      learner: {name: oml, learning_rate: 0.001}
      backbone: &wide
        last_channels: 1024
        pooled: true
        pretraining:
          {classes: 20, min_shots: 3, max_shots: 3, dropout: 0, learning_rate: 0.002, schedule: cosine}
    prototypes, wide:  # OML's network and episodes, with the prototypical loss.
      backbone: *wide
seeds: 5

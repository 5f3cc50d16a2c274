# Figure 5 of Federated Reconnaissance: accuracy against the base classes that were pretrained on.
# All 50 are still known and tested, so that only the backbone differs.
base: mini-imagenet
axes:
  evaluation.every_round: [100]
  backbone.pretraining.first_classes: [5, 10, 20, 35, 50]
seeds: 5

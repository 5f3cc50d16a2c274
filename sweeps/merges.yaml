# Three ways for the aggregator to merge, on a backbone that is about as accurate as the paper's.
base: mini-imagenet-best
axes:
  head: [nearest-mean]
  gossip.protocol: [central]
  evaluation: [{points: 2, every_round: 100}]
  learner.name: [stored, prototypes, squared-step]
seeds: 5

# `table1-gradient`, cut down to 20 CPU minutes a seed: images of 32 pixels, 6 epochs on the
# base classes in place of 200, a quarter of the exemplars, and far fewer epochs a mission.
base: mini-imagenet-icarl
axes:
  size:
    small:
      data.image_size: 32
      backbone.pretraining: {episodes: 2340, halve_every: 1950}
      evaluation: {points: 4, every_round: 6}
  method:
    Upper: {learner.name: upper}
    prototypes: {learner.name: prototypes, gossip.protocol: central}
    iCaRL: {learner: {name: icarl, epochs: 1, exemplars: 1000}}
    Lower: {learner: {name: lower, epochs: 4}}
seeds: 5

# The prototypes' rows of Table 1 of Federated Reconnaissance, with its settings, which need a GPU.
# docs/paper.md gives the shorter command for a CPU. `table1-gradient` has the other rows.
base: mini-imagenet
axes:
  pretraining:
    k-shot: {}
    plain: {backbone.pretraining.max_shots: 5}
  merge:
    stored: {learner.name: stored}
    online: {}
    squared step: {learner.name: squared-step}
    peer to peer: {gossip.protocol: ledger}
seeds: 5

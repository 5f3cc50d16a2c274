# Figure 4 of Federated Reconnaissance: the collective ascent, at 5 examples a class and mission.
base: mini-imagenet
axes:
  missions.examples: [5]
  evaluation.every_round: [4]
  fleet:
    aggregator: {}
    peer to peer: {gossip.protocol: ledger}
    isolated: {gossip.protocol: isolated}
seeds: 5

# The benchmark of Federated Reconnaissance, with its settings: five clients round an aggregator.
# It needs the images in $P2P_RECON_DATA/mini-imagenet, and a GPU for this much pretraining.
# With gossip.protocol: ledger, the same missions run peer to peer over the ring.
data: {source: mini-imagenet}
backbone:
  name: conv4
  pretraining: {episodes: 30000, classes: 5, min_shots: 5, max_shots: 50}
clients: {count: 5}
missions: {mode: rounds, classes: 5, examples: 30, every: 10min}
topology: {generator: ring}
network: {bandwidth: 100Mbit/s}
gossip: {protocol: central}
evaluation: {cross_entropy: true}
runtime: {engine: ray}

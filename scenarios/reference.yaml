# The workload on which protocols are compared: 100 clients learn mini-ImageNet's 50 field classes.
# It needs the images in $P2P_RECON_DATA/mini-imagenet, and pretrains for minutes the first time.
data: {source: mini-imagenet}
backbone:
  pretraining: {loss: classification, episodes: 2000, classes: 16, max_shots: 1, halve_every: 500}
clients: {count: 100}
missions: {classes: 5, examples: 5, every: 60s}
topology: {generator: random_regular, d: 4}
network: {latency: 20ms}
gossip: {protocol: thrifty, codec: int8}

# Options as axes: p2p-recon sweep examples/sweep.yaml
base: prototypes.yaml
axes:
  gossip.options.p: [0.3, 0.6, 1.0]
  gossip.codec_options.k: [8, 32]
seeds: 2

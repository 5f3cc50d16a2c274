# Prototypes or gradients? Accuracy against bytes, for both on the same embeddings, on a good network
# and on a real contact trace. benchmarks/tuning/prototypes_or_gradients.py chose each method's
# settings. The trace is CRAWDAD's Haggle trace of Cambridge's students, in The ONE's format,
# under the name below in $P2P_RECON_DATA/topologies.
base: usps
axes:
  network:
    4-regular graph: {}
    Cambridge trace: {topology.file: one_haggle_cambridge_students.tsv, missions.every: 274h}
  method:
    prototypes: {gossip: {protocol: thrifty, codec: int8, every: 1s}}
    gossip-learning:
      learner: {name: gossip-learning, learning_rate: 0.3, options: {steps: 15, decay: 0.01}}
      gossip: {codec: int4, options: {partitions: 4}}
    epidemic:
      learner: {name: epidemic, learning_rate: 0.3, options: {steps: 15, decay: 0.01}}
      gossip: {codec: int4, fanout: 1}
    dpsgd:
      learner: {name: dpsgd, learning_rate: 0.3, options: {steps: 15, decay: 0.01}}
      gossip: {codec: int4}
    choco:
      learner: {name: choco, learning_rate: 0.3, options: {steps: 2, decay: 0.01}}
      gossip: {codec: top-k, codec_options: {share: 0.02, values: float16}}
  gossip.budget: [3kB, 10kB, 30kB, 100kB, 300kB]
seeds: 3

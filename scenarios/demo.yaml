# What a bare `p2p-recon run` does. 36 clients on a grid learn rendered letters, on three Ray actors.
# The grid is cut in two for 24 s. When it heals, both halves catch up, with nothing counted twice.
data: {source: glyphs}
clients: {count: 36}
missions: {classes: 2, examples: 3, every: 12s, count: 4, reshare: 0.2}
topology: {generator: grid}
network: {latency: 100ms, bandwidth: 1Mbit/s, loss: 0.05}
faults:
  - {kind: partition, groups: 2, at: 4s, until: 28s}
gossip: {every: 1s}
evaluation: {points: 40, trace: true}
runtime: {engine: ray, actors: 3}

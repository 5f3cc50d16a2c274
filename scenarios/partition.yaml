# Twelve clients in three clusters lose the links between them for 40 s. Each cluster climbs on what
# it sees, and when the links return all catch up, with nothing counted twice.
data: {source: glyphs}
clients: {count: 12}
missions: {classes: 2, examples: 2, every: 10s, reshare: 20%, count: 10}
topology: {generator: clustered, clusters: 3}
network: {latency: 30ms, jitter: 20ms, loss: 5%, burst: 1s}
faults:
  - {kind: partition, groups: 3, at: 5s, until: 45s}
evaluation: {points: 40}
runtime: {actors: 2}

# The star loses its aggregator for 40 s, and every client is left with what it sees for itself.
# outage-gossip.yaml has the same missions; topologies/star_beside_gossip.py plots the two together.
data: {source: glyphs}
clients: {count: 12}
missions: {classes: 2, examples: 2, every: 10s, reshare: 20%, count: 10}
faults:
  - {kind: crash, clients: aggregator, at: 5s, until: 45s, memory: kept}
gossip: {protocol: central}
evaluation: {points: 40}
runtime: {actors: 2}

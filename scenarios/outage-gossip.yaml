# The fleet of outage-star.yaml with no aggregator. It loses one client for the same 40 s, and the
# others carry on round the gap.
data: {source: glyphs}
clients: {count: 12}
missions: {classes: 2, examples: 2, every: 10s, reshare: 20%, count: 10}
topology: {generator: random_regular, d: 4}
faults:
  - {kind: offline, clients: [0], at: 5s, until: 45s}
gossip: {protocol: ledger}
evaluation: {points: 40}
runtime: {actors: 2}

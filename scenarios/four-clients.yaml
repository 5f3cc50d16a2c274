# Rendered letters, on four client actors in a ring.
data: {source: glyphs}
clients: {count: 4}
missions: {classes: 5, examples: 5, every: 3s, reshare: 0.2}
topology: {generator: ring}
network: {latency: 20ms, bandwidth: 1Mbit/s, loss: 0.05}
gossip: {protocol: ledger, every: 2s}

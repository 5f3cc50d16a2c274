# Two teams on slow, lossy radios, joined by one link, often see the same rendered letters.
data: {source: glyphs}
missions: {classes: 5, examples: 5, every: 10s, reshare: 0.5}
topology: {file: ../topologies/two-teams.edges}
network: {latency: 200ms, jitter: 100ms, bandwidth: 19.2kbit/s, loss: 0.2}
gossip: {protocol: ledger, every: 2s}

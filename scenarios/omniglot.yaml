# Eight client actors learn Omniglot's 659 evaluation characters over a lossy graph with cycles.
# Three examples in ten are ones that some client has already seen.
data: {source: omniglot}
backbone: {name: conv4, pretraining: {episodes: 600}}
clients: {count: 8, gpu_fraction: auto}
missions: {classes: 10, examples: 5, every: 3s, reshare: 0.3}
topology: {generator: watts_strogatz, k: 4, p: 0.2}
network: {latency: 20ms, bandwidth: 1Mbit/s, loss: 0.1}
gossip: {protocol: ledger, every: 3s}
runtime: {engine: ray}

# pFedDIL on four sets of digits, one after another. docs/pfeddil.md has the results.
data: {source: digits, image_size: 24}
backbone: {name: conv3}
learner: {name: pfeddil, lambda: 0.5, batch: 32}
clients: {count: 15}
missions: {alpha: 0.1, active: 40%, rounds: 15}
network: {bandwidth: 100Mbit/s}
evaluation: {every_round: 3}
runtime: {engine: ray}

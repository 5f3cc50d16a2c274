# Sixty cells on rendered letters: five protocols, four budgets and three seeds.
base:
  clients: {count: 30}
  missions: {classes: 5, examples: 5, every: 20s}
  topology: {generator: random_regular, d: 4}
  gossip: {codec: int8, every: 250ms}
  runtime: {until: 90s}
axes:
  gossip.protocol: [thrifty, flood, average, push-sum, central]
  gossip.budget: [3 floors, 6 floors, 15 floors, 50 floors]
seeds: 3

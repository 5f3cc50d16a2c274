# The reference sweep on other data and other graphs, with thrifty's defaults unchanged.
base:
  clients: {count: 100}
  missions: {classes: 5, examples: 5, every: 60s}
  gossip: {codec: int8}
axes:
  workload:
    glyphs, 4-regular: {topology: {generator: random_regular, d: 4}, runtime.until: 75s}
    glyphs, ring: {topology: {generator: ring}, runtime.until: 75s}
    glyphs, scale-free: {topology: {generator: barabasi_albert, m: 2}, runtime.until: 75s}
    mini-ImageNet, ring:
      topology: {generator: ring}
      data: {source: mini-imagenet}
      backbone: &conv4
        pretraining: {loss: classification, episodes: 2000, classes: 16, max_shots: 1, halve_every: 500}
      runtime.until: 250s
    mini-ImageNet, scale-free:
      topology: {generator: barabasi_albert, m: 2}
      data: {source: mini-imagenet}
      backbone: *conv4
      runtime.until: 250s
  setting:
    thrifty: {gossip: {protocol: thrifty}}
    thrifty 3: {gossip: {protocol: thrifty, budget: 3 floors}}
    thrifty 5: {gossip: {protocol: thrifty, budget: 5 floors}}
    thrifty 10: {gossip: {protocol: thrifty, budget: 10 floors}}
    thrifty 30: {gossip: {protocol: thrifty, budget: 30 floors}}
    thrifty 100: {gossip: {protocol: thrifty, budget: 100 floors}}
    flood 3: {gossip: {protocol: flood, budget: 3 floors, fanout: 2}}
    flood 5: {gossip: {protocol: flood, budget: 5 floors, fanout: 2}}
    flood 10: {gossip: {protocol: flood, budget: 10 floors, fanout: 2}}
    flood 30: {gossip: {protocol: flood, budget: 30 floors}}
    flood 100: {gossip: {protocol: flood, budget: 100 floors}}
    average by 100%: {gossip: {protocol: average, growth: 100%, every: 50ms, fanout: all}}
    average by 20%: {gossip: {protocol: average, growth: 20%, every: 100ms}}
    push-sum by 800%: {gossip: {protocol: push-sum, growth: 800%, every: 100ms}}
    push-sum by 100%: {gossip: {protocol: push-sum, growth: 100%, every: 100ms}}
    central 3: {gossip: {protocol: central, budget: 3 floors, every: 100ms}}
    central 10: {gossip: {protocol: central, budget: 10 floors, every: 100ms}}
seeds: 3

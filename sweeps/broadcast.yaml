# The reference workload on radios, in packets of 1,500 bytes. Every row has the same codec.
base: reference
axes:
  runtime.until: [250s]
  network.mtu: [1500]
  setting:
    thrifty: {gossip: {protocol: thrifty}}
    with broadcast: {network.broadcast: true}
    with broadcast, by 300%: {network.broadcast: true, gossip.growth: 300%}
    with broadcast, by 500%: {network.broadcast: true, gossip.growth: 500%}
    central 10: {gossip: {protocol: central, budget: 10 floors, every: 100ms}}
seeds: 5

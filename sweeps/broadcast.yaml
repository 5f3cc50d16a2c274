# The reference workload as a radio counts it: UDP and IP headers, in packets of 1,500 bytes.
base: reference
axes:
  runtime.until: [250s]
  network.header: [28]
  network.mtu: [1500]
  setting:
    thrifty: {gossip: {protocol: thrifty}}
    with broadcast: {network.broadcast: true}
    with broadcast, by 300%: {network.broadcast: true, gossip.growth: 300%}
    with broadcast, by 500%: {network.broadcast: true, gossip.growth: 500%}
    the paper's star: {gossip: {protocol: central, codec: float32}}
seeds: 5

# The reference workload as a radio counts it: UDP and IP headers, in packets of 1,500 bytes.
# The growths with broadcast were chosen on the seeds 10 and 11.
base: reference
axes:
  runtime.until: [250s]
  network.header: [28]
  network.mtu: [1500]
  setting:
    thrifty: {gossip: {protocol: thrifty}}
    with broadcast: {network.broadcast: true}
    with broadcast, by 150%: {network.broadcast: true, gossip.growth: 150%}
    with broadcast, by 300%: {network.broadcast: true, gossip.growth: 300%}
    the paper's star: {gossip: {protocol: central, codec: float32}}
seeds: 5

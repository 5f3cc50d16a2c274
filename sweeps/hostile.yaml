# The reference workload with 30% reshares, 10% loss and a tenth of the clients offline at any time,
# at 25 floors a client. The missions end by 353 s.
base: reference
axes:
  workload:
    hostile:
      missions.reshare: 30%
      network.loss: 10%
      faults: [{kind: churn, share: 10%}]
      runtime.until: 355s
  setting:
    thrifty: {gossip: {protocol: thrifty}}
    thrifty 25: {gossip: {protocol: thrifty, budget: 25 floors}}
    flood 25: {gossip: {protocol: flood, budget: 25 floors}}
    push-sum 25: {gossip: {protocol: push-sum, budget: 25 floors, every: 500ms}}
    central 25: {gossip: {protocol: central, budget: 25 floors, every: 100ms}}
seeds: 5

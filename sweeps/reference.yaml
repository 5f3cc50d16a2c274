# Regret against bytes for every protocol on the reference workload: the README's figure.
# Each baseline has settings chosen for their regret a byte in trials on another seed. A number is
# a budget in floors. The missions end by 246 s, and no protocol is charged for talking on after that.
base: reference
axes:
  runtime.until: [250s]
  setting:
    thrifty: {gossip: {protocol: thrifty}}
    thrifty 3: {gossip: {protocol: thrifty, budget: 3 floors}}
    thrifty 5: {gossip: {protocol: thrifty, budget: 5 floors}}
    thrifty 10: {gossip: {protocol: thrifty, budget: 10 floors}}
    thrifty 30: {gossip: {protocol: thrifty, budget: 30 floors}}
    thrifty 100: {gossip: {protocol: thrifty, budget: 100 floors}}
    flood 3: {gossip: {protocol: flood, budget: 3 floors, fanout: 2}}
    flood 10: {gossip: {protocol: flood, budget: 10 floors, fanout: 2}}
    flood 30: {gossip: {protocol: flood, budget: 30 floors}}
    flood 100: {gossip: {protocol: flood, budget: 100 floors}}
    average 3: {gossip: {protocol: average, budget: 3 floors, every: 250ms}}
    average 4: {gossip: {protocol: average, budget: 4 floors, every: 100ms}}
    average by 30%: {gossip: {protocol: average, growth: 30%, every: 100ms}}
    average by 0%: {gossip: {protocol: average, growth: 0, every: 100ms}}
    push-sum 3: {gossip: {protocol: push-sum, budget: 3 floors, every: 250ms}}
    push-sum 10: {gossip: {protocol: push-sum, budget: 10 floors, every: 500ms}}
    push-sum by 100%: {gossip: {protocol: push-sum, growth: 100%, every: 100ms}}
    push-sum 100: {gossip: {protocol: push-sum, budget: 100 floors, every: 500ms}}
    ledger: {gossip: {protocol: ledger, every: 250ms}}
    central 3: {gossip: {protocol: central, budget: 3 floors, every: 100ms}}
    central 10: {gossip: {protocol: central, budget: 10 floors, every: 100ms}}
    central: {gossip: {protocol: central, every: 100ms}}
    the paper's star: {gossip: {protocol: central, codec: float32}}
seeds: 5

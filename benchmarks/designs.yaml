# thrifty beside the designs of designs.py, on the reference workload.
base: reference
axes:
  gossip.protocol: [thrifty, "designs:AdoptAndAdd", "designs:AlwaysPush", "designs:TreeOfSums"]
  gossip.growth: [40%, 120%]
seeds: 3

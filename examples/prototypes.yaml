# Five of the examples in one run: p2p-recon run examples/prototypes.yaml
gossip:
  protocol: own_protocol:Rumor
  options: {p: 0.8}
  codec: own_codec:TopK
  codec_options: {k: 32}
head: own_head:Minkowski
missions: {mode: "own_workload:Scouts"}
evaluation: {metrics: ["own_metric:Mastered"]}
runtime: {engine: local}

format: 1
seed: 1
data:
  source: ../../inputs/81aec0173dd241d3/data.npz
  inputs: vectors
  label_column: null
  ignore_columns: []
  resplit: false
  domains: null
  base_classes: 0
  test_per_class: 5
  test_share: null
  unreadable: refuse
  ids: content
  field_classes: null
  field_examples: null
  test_examples: null
  split: halves
  image_size: null
  white_level: null
  hold_out: 0
  validation: 0.0
backbone:
  name: conv4
  weights: null
  preprocessing: library
  last_channels: 64
  pooled: false
  pretraining:
    loss: prototypical
    episodes: 300
    classes: 20
    min_shots: 1
    max_shots: 5
    batch: null
    first_classes: null
    augment: none
    crop: null
    dropout: 0.2
    optimiser: adam
    learning_rate: 0.001
    weight_decay: 0.0
    schedule: halves
    halve_every: 2000
    seed: 0
learner:
  name: choco
  options:
    steps: 1
    momentum: 0.0
    decay: 0.0
    slowdowns:
    - 1.0
    inputs: auto
    standardise: auto
    reference_epochs: 20
  model: null
  loss: cross-entropy
  optimiser: sgd
  rounds: 5
  epochs: null
  batch: 64
  learning_rate: null
  weight_decay: 0.0
  exemplars: 4000
  server_steps: 50
  training_time: 0s
  wait: 30s
  lambda: 0.5
  strength: null
  hidden: 256
  mixes: 4
head: nearest-mean
head_options: {}
clients:
  count: 5
  gpu_fraction: auto
missions:
  classes: 5
  examples: 5
  every: 10s
  mode: static
  options: {}
  reshare: 0.0
  count: null
  skew: none
  regions: 4
  zipf: 1.0
  order: same
  alpha: 1.0
  rounds: 10
  active: 1.0
topology:
  generator: watts_strogatz
  k: 4
  p: 0.2
network:
  latency: 20ms
  jitter: 0s
  bandwidth: 1Mbit/s
  loss: 0.0
  burst: 0s
  repeat: 0.0
  reorder: 0.0
  reorder_delay: 1s
  corrupt: 0.0
  header: 0
  mtu: null
  retries: 0
  broadcast: false
faults: []
gossip:
  protocol: choco
  options:
    patience: 0.5
    gamma: 0.3
  every: 1s
  codec: top-k
  codec_options:
    share: 0.1
    values: float32
  projection: null
  variance: false
  merge: mean
  budget: null
  growth: auto
  exchange: push
  fanout: auto
privacy:
  min_examples: 1
  noise: 0.0
  clip: null
  delta: 1.0e-05
evaluation:
  points: 1
  sample: 20
  every_round: 1
  base: true
  cross_entropy: false
  metrics: []
  metric_options: {}
  trace: false
  trace_clients: null
  trace_from: 0s
  trace_until: null
runtime:
  engine: local
  clock: virtual
  actors: auto
  memory: null
  checkpoint_every: 5min
  cluster_wait: 5min
  speed: 1.0
  until: null

# Twenty moving clients that send UDP over ad hoc Wi-Fi.
clients: {count: 20}
topology: {generator: random_waypoint}
network:
  # UDP has 8 bytes (RFC 768) and IPv4 20 (RFC 791). IEEE 802.11 adds 24 for the frame's header,
  # 8 for LLC/SNAP and 4 for the checksum.
  header: 64
  mtu: 1536           # An IP packet of 1,500 bytes (RFC 894), and 802.11's 36.
  bandwidth: 6Mbit/s  # This is 802.11a/g's lowest rate, at which broadcasts usually go.
  retries: 6          # 802.11's dot11ShortRetryLimit is 7 attempts by default.
  broadcast: true
  latency: 2ms        # The latency and the loss are assumptions, since they depend on the site.
  loss: 10%
gossip: {protocol: thrifty, codec: int8}
runtime: {engine: local}

# Twelve fixed clients that talk by LoRa at 868 MHz, with a spreading factor of 7 on 125 kHz.
# The figures are those of data rate 5 in LoRaWAN's Regional Parameters, for EU863-870.
clients: {count: 12}
missions: {every: 1h}
topology: {generator: grid}
network:
  header: 13            # A LoRaWAN frame's header, port and integrity code.
  mtu: 235              # The largest payload is 222 bytes where repeaters are allowed for.
  bandwidth: 5470bit/s
  broadcast: true
  latency: 13ms         # The preamble has 12.25 symbols of 1.024 ms.
  loss: 10%             # This is an assumption, since it depends on the site.
gossip:
  protocol: thrifty
  codec: int8
  every: 10s
  budget: 54bit/s       # ETSI EN 300 220 allows a duty cycle of 1% in the usual sub-bands.
runtime: {engine: local, until: 20h}

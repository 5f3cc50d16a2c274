# Sixteen drones roam four square kilometres with short, slow radios. The graph is never connected,
# so news travels by being carried, and a transfer is cut off when two drones part.
data: {source: glyphs}
clients: {count: 16}
missions: {classes: 2, examples: 3, every: 40s, reshare: 20%, count: 6}
topology: {generator: random_waypoint, area: 2km, range: 200m, speed: 15m/s, duration: 15min}
network: {latency: 10ms, bandwidth: 19.2kbit/s, loss: 10%, burst: 2s, corrupt: 1%}
evaluation: {points: 12}
runtime: {actors: 2}

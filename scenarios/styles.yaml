# pFedDIL on rendered letters in four styles, one after another. It needs no download.
data: {source: glyphs, domains: [chalk, ink, outline, pencil]}
learner: {name: pfeddil, batch: 16, epochs: 2}
clients: {count: 4}
missions: {alpha: 1, active: 75%, rounds: 6}
topology: {generator: ring}
network: {bandwidth: 100Mbit/s}

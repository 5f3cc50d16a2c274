data: {source: table.csv}
missions: {mode: static}
topology: {generator: ring}
runtime: {engine: local}

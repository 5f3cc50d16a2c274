"""The tables workload's packing and merging with no simulator, which no simulator can beat."""

import random

import tables
from stopwatch import stopwatch


def main():
    options = tables.argument_parser(__doc__).parse_args()
    graph = tables.regular_graph(options.nodes)
    random.seed(0)
    with stopwatch() as facts:
        held = [tables.first_table(node) for node in range(options.nodes)]
        facts["messages"] = 0
        for sender in [*range(options.nodes)] * options.rounds:
            receiver, payload = random.choice(graph[sender]), tables.pack(held[sender])
            held[receiver] = tables.merge(held[receiver], tables.unpack(payload))
            facts["messages"] += 1
    tables.check([each.means for each in held], facts["messages"], options.nodes, options.rounds)


if __name__ == "__main__":
    main()

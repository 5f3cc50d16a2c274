"""A function of time: a satellite passes over six ground stations, and sees one at a time."""

import networkx as nx

import p2p_recon

STATIONS = ["Kiruna", "Matera", "Malindi", "Perth", "Awarua", "Inuvik"]
SECONDS_BETWEEN, SECONDS_IN_VIEW = 30, 12


def sky(seconds: float) -> nx.Graph:
    graph = nx.empty_graph([*STATIONS, "satellite"])
    passes, since_rise = divmod(seconds, SECONDS_BETWEEN)
    if since_rise < SECONDS_IN_VIEW:
        graph.add_edge("satellite", STATIONS[int(passes) % len(STATIONS)], bandwidth="64kbit/s")
    return graph


scenario = p2p_recon.Scenario(
    topology={"links": sky, "duration": "12min"},
    missions={"every": "1min", "count": 3},
    runtime={"engine": "local"},
)
result = p2p_recon.run(scenario, progress=True)
print(result)
result.plot("spread").savefig("orbit.png")

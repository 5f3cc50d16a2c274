"""A networkx graph with links of its own: a honeycomb whose radios get worse towards the east."""

import networkx as nx

import p2p_recon

mesh = nx.hexagonal_lattice_graph(2, 3)  # Its nodes are (column, row).
for (column, _), _, link in mesh.edges(data=True):
    link.update(latency=0.01 + 0.05 * column, bandwidth="250kbit/s", loss=0.1 * column)

scenario = p2p_recon.Scenario(topology=mesh, missions={"count": 2}, runtime={"engine": "local"})
result = p2p_recon.run(scenario, progress=True)
print(result)
result.plot("traffic").savefig("hex_mesh.png")

"""The star loses its aggregator while gossip loses a client: the same missions, in one plot."""

import p2p_recon

star, gossip = (
    p2p_recon.run(p2p_recon.Scenario.load(name).replace(runtime={"engine": "local"}), progress=True)
    for name in ("outage-star", "outage-gossip")
)
print(star, gossip, sep="\n\n")
star.plot(beside={"ledger": gossip}).savefig("star_beside_gossip.svg")

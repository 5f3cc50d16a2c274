"""How the models of `domains/` are averaged, round by round: by a server, or by neighbours."""

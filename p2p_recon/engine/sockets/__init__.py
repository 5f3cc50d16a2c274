"""The engine `sockets`: a process for each peer, linked by the transport of real nodes."""

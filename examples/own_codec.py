"""A codec: send only the largest numbers of each vector, with their places."""

from dataclasses import dataclass

import numpy as np

from p2p_recon import Codec, option

ENTRY = np.dtype([("place", "<u4"), ("value", "<f2")])


class TopK(Codec):
    @dataclass
    class Options:
        k: int = option(16, "How many numbers of each vector are kept.")

    def pack(self, vectors):
        places = np.argsort(-np.abs(vectors), axis=1)[:, : self.setup.options.k]
        entries = np.empty(places.shape, ENTRY)
        entries["place"], entries["value"] = places, np.take_along_axis(vectors, places, axis=1)
        return entries.tobytes()

    def unpack(self, packed):
        kept = min(self.setup.options.k, self.dimension)
        entries = np.frombuffer(packed, ENTRY).reshape(-1, kept)
        vectors = np.zeros((len(entries), self.dimension), np.float32)
        np.put_along_axis(vectors, entries["place"], entries["value"], axis=1)
        return vectors

"""How a sequence falls into chunks, as in csrc/vidrial/retention/chunks.cuh."""

from typing import NamedTuple

TILE = LAG = 64
_STEP = 2 * TILE

# For each head size: the longest sequence that is fastest as one chunk, and else the best chunk.
_FASTEST = {32: (2048, 512), 64: (5120, 768), 128: (16384, 2304)}


def tiles(rows: int, tile: int = TILE) -> int:
    return -(-rows // tile)


class Side(NamedTuple):
    """The chunks of the queries, or those of the keys."""

    size: int
    chunks: int
    length: int
    keys: bool
    whole: bool

    def boundary(self, chunk: int) -> int:
        return self.length if chunk == self.chunks else max(chunk * self.size - LAG, 0)

    def rows(self, chunk: int) -> slice:
        if self.keys:
            return slice(self.boundary(chunk), self.boundary(chunk + 1))
        return slice(chunk * self.size, min((chunk + 1) * self.size, self.length))

    @property
    def active(self) -> range:
        """The chunks that read a state."""
        if self.whole:
            return range(self.chunks)
        return range(self.chunks - 1) if self.keys else range(1, self.chunks)

    @property
    def span(self) -> range:
        """Their rows."""
        active = self.active
        return range(self.rows(active[0]).start, self.rows(active[-1]).stop) if active else range(0)

    def in_span(self, rows: slice) -> slice:
        return slice(rows.start - self.span.start, rows.stop - self.span.start)

    def pieces(self, rows: int) -> int:
        """At least the number of jobs of so many rows that one head has."""
        return (self.chunks + self.keys) * tiles(min(self.size, self.length), rows)


def queries_of(length: int, head_size: int, deg: int, chunk_size: int | None, whole: bool) -> Side:
    if chunk_size is None:
        longest, chunk_size = _FASTEST[head_size]
        if deg != 2 or length <= longest:
            chunk_size = length
    size = tiles(min(chunk_size, length), _STEP) * _STEP
    return Side(size, tiles(length, size), length, False, whole)

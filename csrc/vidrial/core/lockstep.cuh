// A ring that all the warps of a block both fill, by cp.async, and consume. It has the calls of a
// Ring, but no barriers or notes: the block must `meet_copies` between a push and the tile's use,
// and again before its stage is pushed anew. Its tiles come from a Tma of all the block's Warps.
#pragma once

#include <vidrial/core/pipeline.cuh>

namespace vidrial {

template <class Tile, int Stages>
struct LockstepRing {
  Tile tiles[Stages];

  VIDRIAL_FN void init(int /*warps*/) {}
};

// For tiles that so many warps load.
template <int Warps, class Tile, int Stages, class Note = NoNote>
using RingFor = conditional_t<Warps == 1, Ring<Tile, Stages, Note>, LockstepRing<Tile, Stages>>;

VIDRIAL_FN void meet_copies() {
  arch::wait_for_copies();
  __syncthreads();
}

template <class Tile, int Stages>
class RingWriter<LockstepRing<Tile, Stages>> {
 public:
  VIDRIAL_FN explicit RingWriter(LockstepRing<Tile, Stages>& ring) : ring(ring) {}

  template <class From, int Rank, class Note = NoNote>
  VIDRIAL_FN void push(const From& from, const int (&corner)[Rank], const Note& note = {}) {
    static_assert(From::loading_warps > 1, "a LockstepRing takes a Tma of all the block's warps");
    push(from.bytes, note,
         [&](Tile& tile, arch::Barrier& done) { from.load(tile.view(), corner, done); });
  }

  template <class Note, class F>
  VIDRIAL_FN void push(int /*bytes*/, const Note&, F&& load) {
    arch::Barrier unused;
    load(next(), unused);
  }

  // The tile to fill.
  VIDRIAL_FN Tile& next() {
    Tile& tile = ring.tiles[stage];
    return stage = (stage + 1) % Stages, tile;
  }

 private:
  LockstepRing<Tile, Stages>& ring;
  unsigned stage = 0;
};

template <class Tile, int Stages, int Step>
class RingReader<LockstepRing<Tile, Stages>, Step> {
 public:
  VIDRIAL_FN explicit RingReader(LockstepRing<Tile, Stages>& ring, unsigned first = 0)
      : ring(ring), stage(first) {}

  VIDRIAL_FN void wait() const {}
  VIDRIAL_FN auto tile() const { return ring.tiles[stage].view(); }
  VIDRIAL_FN void advance() {
    if constexpr (Step < Stages) stage = (stage + Step) % Stages;
  }
  VIDRIAL_FN void pop() { advance(); }
  VIDRIAL_FN void pop_unfenced() { advance(); }

 private:
  LockstepRing<Tile, Stages>& ring;
  unsigned stage;
};

}  // namespace vidrial

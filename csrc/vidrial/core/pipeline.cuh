// A ring of shared tiles that one warp fills asynchronously and other warps consume.
#pragma once

#include <vidrial/core/tma.cuh>

namespace vidrial {

struct NoNote {};

// A Note is a small struct that travels with each tile, such as what the tile is for.
template <class Tile, int Stages, class Note = NoNote>
struct Ring {
  Tile tiles[Stages];
  arch::Barrier full[Stages], empty[Stages];
  Note notes[Stages];
  static constexpr int used_bytes = round_up(sizeof(tiles), 8) + 2 * sizeof(full) + sizeof(notes);

  // For one thread, before a __syncthreads. `warps` read each tile.
  VIDRIAL_FN void init(int warps) {
    unroll<Stages>([&](int stage) {
      full[stage].init(1);
      empty[stage].init(warps);
    });
    arch::fence_shared_for_async();
  }
};

// Stands for a ring that a config does not need.
struct NoRing {
  VIDRIAL_FN void init(int /*warps*/) {}
};

namespace detail {

// Counts through two laps of a ring, which is all that a barrier's parity can tell apart.
template <int Stages>
struct Cursor {
  unsigned count = 0;

  VIDRIAL_FN int stage() const { return count % Stages; }
  VIDRIAL_FN int parity() const { return count / Stages; }
  VIDRIAL_FN void advance(int steps) { count = (count + steps) % (2 * Stages); }
};

}  // namespace detail

template <class R>
class RingWriter;

template <class R>
RingWriter(R&) -> RingWriter<R>;

// Every lane of the warp makes the same calls.
template <class Tile, int Stages, class Note>
class RingWriter<Ring<Tile, Stages, Note>> {
 public:
  VIDRIAL_FN explicit RingWriter(Ring<Tile, Stages, Note>& ring) : ring(ring) {}

  // Waits for a free stage, and starts loading the tile at `corner` into it.
  template <class From, int Rank>
  VIDRIAL_FN void push(const From& from, const int (&corner)[Rank], const Note& note = {},
                       Reuse reuse = Reuse::likely) {
    push(from.bytes, note,
         [&](Tile& tile, arch::Barrier& done) { from.load(tile.view(), corner, done, reuse); });
  }

  // For a stage of several parts. load(tile, barrier) must load `bytes`, and do nothing else.
  template <class F>
  VIDRIAL_FN void push(int bytes, const Note& note, F&& load) {
    if constexpr (!hopper) return push_together(bytes, note, load);
    const int stage = free_stage();
    if (arch::elect_one()) announce(stage, bytes, note), load(ring.tiles[stage], ring.full[stage]);
    cursor.advance(1);
  }

  // Every lane calls load(tile, barrier). Their TMA loads must come to `bytes` in all.
  template <class F>
  VIDRIAL_FN void push_together(int bytes, const Note& note, F&& load) {
    const int stage = free_stage();
    load(ring.tiles[stage], ring.full[stage]);
    if constexpr (!hopper) arch::hold_for_copies(ring.full[stage]);
    __syncwarp();
    if (arch::elect_one()) announce(stage, bytes, note);
    cursor.advance(1);
  }

  // Sends a note with no tile, such as "no more work".
  VIDRIAL_FN void push_note(const Note& note) {
    push(0, note, [](Tile&, arch::Barrier&) {});
  }

  // Waits for it, as each push does.
  VIDRIAL_FN int free_stage() {
    ring.empty[cursor.stage()].wait(cursor.parity() ^ 1);
    __syncwarp();  // no lane may still be looking when the barrier moves on
    return cursor.stage();
  }

 private:
  VIDRIAL_FN void announce(int stage, int bytes, const Note& note) {
    if constexpr (!is_same_v<Note, NoNote>) ring.notes[stage] = note;
    ring.full[stage].arrive_expecting(bytes);
  }

  Ring<Tile, Stages, Note>& ring;
  detail::Cursor<Stages> cursor;
};

// Reads every Step-th tile from `first` on, so that Step readers can deal a ring among them.
template <class R, int Step = 1>
class RingReader;

template <class Tile, int Stages, class Note, int Step>
class RingReader<Ring<Tile, Stages, Note>, Step> {
  static_assert(Stages % Step == 0, "each stage must always go to the same reader");

 public:
  VIDRIAL_FN explicit RingReader(Ring<Tile, Stages, Note>& ring, unsigned first = 0)
      : ring(ring), cursor{first} {}

  VIDRIAL_FN void wait() const { ring.full[cursor.stage()].wait(cursor.parity()); }
  VIDRIAL_FN auto tile() const { return ring.tiles[cursor.stage()].view(); }
  VIDRIAL_FN const Note& note() const { return ring.notes[cursor.stage()]; }

  // This warp is done with the tile. The tensor cores can hold up a `load` from it for longer than
  // TMA takes to refill the stage, so the fence waits for such loads.
  VIDRIAL_FN void pop() {
    arch::fence_shared_for_async();
    pop_unfenced();
  }

  // For a tile that only a finished product has read.
  VIDRIAL_FN void pop_unfenced() {
    release(cursor.stage());
    advance();
  }

  // The two halves of pop_unfenced, for a reader that needs two tiles at once.
  VIDRIAL_FN void advance() { cursor.advance(Step); }
  VIDRIAL_FN auto previous_tile() const { return ring.tiles[previous_stage()].view(); }
  VIDRIAL_FN void release_previous() { release(previous_stage()); }

 private:
  VIDRIAL_FN int previous_stage() const { return (cursor.count + Stages - Step) % Stages; }

  VIDRIAL_FN void release(int stage) {
    __syncwarp();
    if (lane_index() == 0) ring.empty[stage].arrive();
  }

  Ring<Tile, Stages, Note>& ring;
  detail::Cursor<Stages> cursor;
};

}  // namespace vidrial

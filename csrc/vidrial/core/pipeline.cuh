// A ring of stages in shared memory, which one warp fills asynchronously and other warps consume.
#pragma once

#include <vidrial/core/tma.cuh>

namespace vidrial {

struct NoMetadata {};

// A StageMetadata is a small struct that travels with each tile, such as what the tile is for.
//
// The Blocks of a cluster may share a pipeline, to fill it by multicast. A stage is then free once
// the consumers of all have popped it, so all must push and pop equally often.
template <class Tile, int Stages, class StageMetadata = NoMetadata, int Blocks = 1>
struct Pipeline {
  static_assert(Stages > 0, "a pipeline needs at least one stage");
  Tile tiles[Stages];
  arch::Barrier full[Stages], empty[Stages];
  StageMetadata metadata[Stages];
  static constexpr int used_bytes =
      round_up(sizeof(tiles), 8) + 2 * sizeof(full) + sizeof(metadata);

  // For one thread, before a barrier of all the Blocks. `warps` of each read a tile, and
  // `producers` push it.
  VIDRIAL_FN void init(int warps, int producers = 1) {
    unroll<Stages>([&](int stage) {
      full[stage].init(producers);
      empty[stage].init(warps * Blocks);
    });
    arch::fence_shared_for_async();
  }
};

// Stands for a pipeline that a config does not need.
struct NoPipeline {
  VIDRIAL_FN void init(int /*warps*/, int /*producers*/ = 1) {}
};

namespace detail {

template <class Tile, class From, int Rank>
constexpr bool check_push() {
  static_assert(
      requires(Tile& tile) { tile.view(); },
      "a pipeline's stages must be tiles, such as a Tma's Tile");
  static_assert(
      requires(const From& from, Tile& tile, const int (&corner)[Rank], arch::Barrier& done) {
        from.load(tile.view(), corner, done);
      },
      "push takes a Tma, or rows_of a RaggedTma, and a corner with one index for each dimension");
  return true;
}

// Counts through two laps of the stages, which is all that a barrier's parity can tell apart.
template <int Stages>
struct Cursor {
  unsigned count = 0;

  VIDRIAL_FN int stage() const { return count % Stages; }
  VIDRIAL_FN int parity() const { return count / Stages; }
  VIDRIAL_FN void advance(int steps) { count = (count + steps) % (2 * Stages); }
};

}  // namespace detail

template <class R>
class PipelineProducer;

template <class R>
PipelineProducer(R&) -> PipelineProducer<R>;

// Every lane of the warp makes the same calls.
template <class Tile, int Stages, class StageMetadata, int Blocks>
class PipelineProducer<Pipeline<Tile, Stages, StageMetadata, Blocks>> {
 public:
  VIDRIAL_FN explicit PipelineProducer(Pipeline<Tile, Stages, StageMetadata, Blocks>& pipeline)
      : pipeline(pipeline) {}

  // Waits for a free stage, and starts loading the tile at `corner` into it.
  template <class From, int Rank>
  VIDRIAL_FN void push(const From& from, const int (&corner)[Rank],
                       const StageMetadata& metadata = {}, Reuse reuse = Reuse::likely) {
    static_assert(detail::check_push<Tile, From, Rank>());
    static_assert(
        !requires { requires From::loading_warps > 1; },
        "one warp fills a Pipeline, so a Tma of several Warps needs a MultistagePipeline");
    push(from.bytes, metadata,
         [&](Tile& tile, arch::Barrier& done) { from.load(tile.view(), corner, done, reuse); });
  }

  // For a stage of several parts. load(tile, barrier) must load `bytes`, and do nothing else.
  template <class F>
  VIDRIAL_FN void push(int bytes, const StageMetadata& metadata, F&& load) {
    if constexpr (!Arch::has_tma) return push_together(bytes, metadata, load);
    const int stage = free_stage();
    if (arch::elect_one())
      announce(stage, bytes, metadata), load(pipeline.tiles[stage], pipeline.full[stage]);
    cursor.advance(1);
  }

  // Every lane calls load(tile, barrier). Their TMA loads must come to `bytes` in all.
  template <class F>
  VIDRIAL_FN void push_together(int bytes, const StageMetadata& metadata, F&& load) {
    const int stage = free_stage();
    load(pipeline.tiles[stage], pipeline.full[stage]);
    if constexpr (!Arch::has_tma) arch::hold_for_copies(pipeline.full[stage]);
    __syncwarp();
    if (arch::elect_one()) announce(stage, bytes, metadata);
    cursor.advance(1);
  }

  // Sends metadata with no tile, such as "no more work".
  VIDRIAL_FN void push_metadata(const StageMetadata& metadata) {
    push(0, metadata, [](Tile&, arch::Barrier&) {});
  }

  // Waits for it, as each push does.
  VIDRIAL_FN int free_stage() {
    pipeline.empty[cursor.stage()].wait(cursor.parity() ^ 1);
    __syncwarp();  // no lane may still be looking when the barrier moves on
    return cursor.stage();
  }

  // After the last push. It keeps the block from exiting before its peers have popped every tile.
  VIDRIAL_FN void tail() {
    if constexpr (Blocks > 1) {
#pragma unroll 1
      for (int i = 0; i < Stages; ++i) free_stage(), cursor.advance(1);
    }
  }

 private:
  VIDRIAL_FN void announce(int stage, int bytes, const StageMetadata& metadata) {
    if constexpr (!is_same_v<StageMetadata, NoMetadata>) pipeline.metadata[stage] = metadata;
    pipeline.full[stage].arrive_expecting(bytes);
  }

  Pipeline<Tile, Stages, StageMetadata, Blocks>& pipeline;
  detail::Cursor<Stages> cursor;
};

// Reads every Step-th tile from `first` on, so that Step readers can share a pipeline.
template <class R, int Step = 1>
class PipelineConsumer;

template <class Tile, int Stages, class StageMetadata, int Blocks, int Step>
class PipelineConsumer<Pipeline<Tile, Stages, StageMetadata, Blocks>, Step> {
  static_assert(Stages % Step == 0,
                "a pipeline's Stages must be a multiple of its consumers' Step");

 public:
  VIDRIAL_FN explicit PipelineConsumer(Pipeline<Tile, Stages, StageMetadata, Blocks>& pipeline,
                                       unsigned first = 0)
      : pipeline(pipeline), cursor{first} {}

  VIDRIAL_FN void wait() const { pipeline.full[cursor.stage()].wait(cursor.parity()); }

  // A wait takes some 50 cycles even if the tile is there. Other work can go between these two.
  VIDRIAL_FN bool try_wait() const { return pipeline.full[cursor.stage()].test(cursor.parity()); }
  VIDRIAL_FN void wait(bool done) const {
    if (!done) [[unlikely]]
      wait();
  }

  VIDRIAL_FN auto tile() const { return pipeline.tiles[cursor.stage()].view(); }
  VIDRIAL_FN const StageMetadata& metadata() const { return pipeline.metadata[cursor.stage()]; }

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
  VIDRIAL_FN auto previous_tile() const { return pipeline.tiles[previous_stage()].view(); }
  VIDRIAL_FN void release_previous() { release(previous_stage()); }

  // Goes back over tiles that it has advanced past and not released, to read them again.
  VIDRIAL_FN void rewind(int tiles) { cursor.advance(2 * Stages - tiles * Step); }

  // For readers that also use one another's tiles, and so all count among each tile's warps.
  VIDRIAL_FN auto tile_of(int reader) const { return pipeline.tiles[stage_of(reader)].view(); }
  VIDRIAL_FN void pop_all() {
    unroll<Step>([&](int reader) { release(stage_of(reader)); });
    advance();
  }

 private:
  VIDRIAL_FN int stage_of(int reader) const { return cursor.stage() / Step * Step + reader; }
  VIDRIAL_FN int previous_stage() const { return (cursor.count + Stages - Step) % Stages; }

  VIDRIAL_FN void release(int stage) {
    __syncwarp();
    if constexpr (Blocks == 1) {
      if (arch::elect_one()) pipeline.empty[stage].arrive();
    } else if (lane_index() < Blocks) {
      arch::arrive_at_rank(pipeline.empty[stage], lane_index());
    }
  }

  Pipeline<Tile, Stages, StageMetadata, Blocks>& pipeline;
  detail::Cursor<Stages> cursor;
};

}  // namespace vidrial

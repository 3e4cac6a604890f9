// A multistage pipeline, which all the warps of a block both fill, by cp.async, and consume. It has
// the calls of a Pipeline, but no barriers or metadata: the block must `sync_copies` between a push
// and the tile's use, and again before its stage is pushed anew. Its tiles come from a Tma of all
// the block's Warps.
#pragma once

#include <vidrial/core/pipeline.cuh>

namespace vidrial {

template <class Tile, int Stages>
struct MultistagePipeline {
  Tile tiles[Stages];

  VIDRIAL_FN void init(int /*warps*/) {}
};

// For tiles that so many warps load.
template <int Warps, class Tile, int Stages, class StageMetadata = NoMetadata>
using PipelineFor = conditional_t<Warps == 1, Pipeline<Tile, Stages, StageMetadata>,
                                  MultistagePipeline<Tile, Stages>>;

VIDRIAL_FN void sync_copies() {
  arch::wait_for_copies();
  __syncthreads();
}

template <class Tile, int Stages>
class PipelineProducer<MultistagePipeline<Tile, Stages>> {
 public:
  VIDRIAL_FN explicit PipelineProducer(MultistagePipeline<Tile, Stages>& pipeline)
      : pipeline(pipeline) {}

  template <class From, int Rank, class StageMetadata = NoMetadata>
  VIDRIAL_FN void push(const From& from, const int (&corner)[Rank],
                       const StageMetadata& metadata = {}) {
    static_assert(detail::check_push<Tile, From, Rank>());
    static_assert(
        requires { requires From::loading_warps > 1; },
        "a MultistagePipeline takes a Tma of all the block's warps");
    push(from.bytes, metadata,
         [&](Tile& tile, arch::Barrier& done) { from.load(tile.view(), corner, done); });
  }

  template <class StageMetadata, class F>
  VIDRIAL_FN void push(int /*bytes*/, const StageMetadata&, F&& load) {
    arch::Barrier unused;
    load(next(), unused);
  }

  // The tile to fill.
  VIDRIAL_FN Tile& next() {
    Tile& tile = pipeline.tiles[stage];
    return stage = (stage + 1) % Stages, tile;
  }

 private:
  MultistagePipeline<Tile, Stages>& pipeline;
  unsigned stage = 0;
};

template <class Tile, int Stages, int Step>
class PipelineConsumer<MultistagePipeline<Tile, Stages>, Step> {
 public:
  VIDRIAL_FN explicit PipelineConsumer(MultistagePipeline<Tile, Stages>& pipeline,
                                       unsigned first = 0)
      : pipeline(pipeline), stage(first) {}

  VIDRIAL_FN void wait() const {}
  VIDRIAL_FN auto tile() const { return pipeline.tiles[stage].view(); }
  VIDRIAL_FN auto tile_of(int reader) const {
    return pipeline.tiles[stage / Step * Step + reader].view();
  }
  VIDRIAL_FN void advance() {
    if constexpr (Step < Stages) stage = (stage + Step) % Stages;
  }
  VIDRIAL_FN void pop() { advance(); }
  VIDRIAL_FN void pop_unfenced() { advance(); }

 private:
  MultistagePipeline<Tile, Stages>& pipeline;
  unsigned stage;
};

}  // namespace vidrial

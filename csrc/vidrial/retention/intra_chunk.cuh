// The intra-chunk part: the weights that no state holds, tile by tile. With one chunk, that is the
// whole quadratic form. Each consumer warpgroup keeps 64 tokens of one side, and one warp streams
// in those of the other. A Pass says what becomes of each such tile.
#pragma once

#include <vidrial/retention/weights.cuh>

namespace vidrial::retention {

// A tile of q and d_out, or of k and v.
template <class Config>
struct IntraChunkTile {
  using T = typename Config::dtype;
  using Heads = Tma<const T, 4, mma_rows, Config::head_size>;
  using Values = Tma<const T, 4, mma_rows, Config::value_size>;
  typename Heads::Tile heads;
  typename Values::Tile values;

  VIDRIAL_FN const IntraChunkTile* view() const { return this; }
};

// Starts the sums from the inter-chunk part, which has only the rows of the side's span.
template <int Cols>
VIDRIAL_FN Accumulator<Cols> inter_chunk_part(const Global<const bfloat16, 4, 8>& inter,
                                              const Work& work, const Side& side) {
  MmaFragment<bfloat16, Cols> x;
  auto rows = inter.matrix(work.batch, work.head).from(work.rows.begin - side.span().begin);
  if (work.rows.begin < side.span().begin) rows.rows = 0;
  load(x, rows);
  return convert<float>(x);
}

template <class Config, class Pass>
struct IntraChunk {
  using Tile = IntraChunkTile<Config>;
  using Roles = WarpRoles<Config::warpgroups, 32>;
  static constexpr int threads = Roles::threads, warpgroups = Config::warpgroups;
  static constexpr bool keys = Pass::rows_are_keys;
  // The queries' statistics, or the keys' sums of gates.
  using Statistics = Tma<const float, 4, keys ? 2 : 1, mma_rows>;

  struct OnlyHeads {
    typename Tile::Heads::Tile heads;

    VIDRIAL_FN const OnlyHeads* view() const { return this; }
  };
  using Own = conditional_t<Pass::keeps_values, Tile, OnlyHeads>;
  using OwnValues =
      conditional_t<Pass::keeps_values, typename Tile::Values, Global<const typename Tile::T, 4>>;
  struct Stage : Tile {
    typename Statistics::Tile statistics;

    VIDRIAL_FN const Stage* view() const { return this; }
  };
  struct Assignment {
    Work work;
    Range streamed;
    double base;
  };
  using ResidentPipeline = Pipeline<Own, Config::resident_stages * warpgroups, Assignment>;
  using Stages = Pipeline<Stage, Config::stages, double>;
  struct Shared {
    ResidentPipeline own;
    Stages stages;
  };

  static VIDRIAL_FN void run(Shared& shared, const typename Tile::Heads& own_heads,
                             const OwnValues& own_values, const typename Tile::Heads& heads,
                             const typename Tile::Values& values, const Statistics& statistics,
                             typename Pass::Tensors tensors, Gates gates, Side side) {
    if (threadIdx.x == 0) {
      shared.own.init(warpgroup_threads / warp_threads);
      shared.stages.init(Roles::consumer_warps);
    }
    __syncthreads();
    // Keys pair with every head of their group.
    const int members = keys ? heads.size(1) / own_heads.size(1) : 1;
    const int sharers = keys ? 1 : own_heads.size(1) / heads.size(1);

    const auto produce = [&] {
      PipelineProducer own(shared.own);
      PipelineProducer stages(shared.stages);
      const Side all{side.size, side.count, side.length, keys, true};
      for_each_work<BalancedScheduler, warpgroups * mma_rows>(
          all, heads.size(0), own_heads.size(1), [&](Work work) {
            const int batch = work.batch, key_head = work.head / sharers;
            const Range streamed = keys ? Range{work.rows.begin, all.queries(work.chunk).end}
                                        : Range{all.boundary(work.chunk), work.rows.end};
#pragma unroll 1
            for (int warpgroup = 0; warpgroup < warpgroups; ++warpgroup) {
              const Work share = work.share_of(warpgroup);
              const int row = min(share.rows.begin, side.length - 1);
              const Assignment metadata{share, streamed, gates.base(batch, key_head, row)};
              own.push(sizeof(Own), metadata, [&](Own& to, arch::Barrier& done) {
                own_heads.load(to.heads.view(), {batch, work.head, share.rows.begin, 0}, done);
                if constexpr (Pass::keeps_values) {
                  own_values.load(to.values.view(), {batch, work.head, share.rows.begin, 0}, done);
                }
              });
            }
#pragma unroll 1
            for (int head = key_head * members; head < (key_head + 1) * members; ++head) {
#pragma unroll 1
              for (int col = streamed.begin; col < streamed.end; col += mma_rows) {
                const double base = gates.base(batch, key_head, col);
                stages.push(sizeof(Tile) + Statistics::bytes, base,
                            [&](Stage& to, arch::Barrier& done) {
                              heads.load(to.heads.view(), {batch, head, col, 0}, done);
                              values.load(to.values.view(), {batch, head, col, 0}, done);
                              statistics.load(to.statistics.view(), {batch, head, 0, col}, done);
                            });
              }
            }
          });
#pragma unroll 1
      for (int warpgroup = 0; warpgroup < warpgroups; ++warpgroup) own.push_metadata({});
    };

    Roles::split(produce, [&](int warpgroup) {
      PipelineConsumer<ResidentPipeline, warpgroups> own(shared.own, warpgroup);
      PipelineConsumer<Stages> stages(shared.stages);
      for (own.wait(); uniform(bool(own.metadata().work)); own.wait()) {
        const Assignment& metadata = own.metadata();
        const int row = uniform(metadata.work.rows.begin);
        const Range streamed{uniform(metadata.streamed.begin), uniform(metadata.streamed.end)};
        const bool idle = uniform(metadata.work.rows.size()) <= 0;
        Pass pass(tensors, metadata.work, gates, side, metadata.work.head / sharers);

        for (int member = 0; member < members; ++member) {
          for (int col = streamed.begin; col < streamed.end; col += mma_rows) {
            stages.wait();
            if (!idle && (keys ? col >= row : col <= row)) {
              const float offset =
                  keys ? stages.metadata() - metadata.base : metadata.base - stages.metadata();
              pass.add(*own.tile(), *stages.tile(), offset, col == row);
            }
            stages.pop_unfenced();
          }
        }
        const Work work = metadata.work;
        own.pop();
        if (!idle) pass.write(tensors, work);
        __syncwarp();
      }
    });
  }
};

}  // namespace vidrial::retention

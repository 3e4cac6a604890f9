// What each chunk adds to a state: its tokens' features, transposed, times their operands. A block
// sums some pairs over one chunk, and over the heads of a group.
#pragma once

#include <vidrial/retention/chunks.cuh>
#include <vidrial/retention/features.cuh>

namespace vidrial::retention {

template <class Config>
struct ChunkSums : Sizes<Config> {
  using S = Sizes<Config>;
  using Roles = WarpRoles<Config::warpgroups, 32>;
  static constexpr int threads = Roles::threads;

  // Each accumulator gives a warp two of the eight values of w.
  static constexpr int accumulators = 2, run_length = 2 * accumulators;
  static constexpr int warps_a_pair = block_size / run_length;
  static constexpr int slices = ceil_div(S::pairs * warps_a_pair, Roles::consumer_warps);
  using Sums = Accumulator<S::wide>;
  // The same values as they are stored, columns of the state by features.
  using Stored = Partition<S::wide, pair_features,
                           Layout<Ints<4, block_size, warps_a_pair>,
                                  Ints<2, block_size * S::wide, run_length * S::wide>>,
                           Layout<Ints<run_length, 2, S::wide / 8>, Ints<S::wide, 1, 8>>>;

  struct Stage {
    typename S::Tokens::Tile tokens;
    typename S::Operands::Tile operands;

    VIDRIAL_FN const Stage* view() const { return this; }
  };
  // The metadata says how many of a stage's tokens belong to an earlier document.
  using Shared = Pipeline<Stage, Config::stages, int>;

  static constexpr void describe(Facts& facts) {
    facts.number("slices", slices);
    facts.layout<Sums>("sums");
    facts.layout<Fragment<bfloat16, Stored>>("stored");
  }

  // `sums` is (batch and head, chunk, pair, column, feature). `starts` is None for queries.
  static VIDRIAL_FN void run(Shared& shared, const typename S::Tokens& x,
                             const typename S::Operands& operands,
                             const Global<bfloat16, 5, 8>& sums, const Global<const int, 2>& starts,
                             Side side) {
    if (threadIdx.x == 0) shared.init(Roles::consumer_warps);
    __syncthreads();
    const int group = x.size(0) * x.size(1) / sums.size(0);

    const auto for_each_job = [&](auto&& f) {
      InOrderScheduler scheduler(sums.size(0) * sums.size(1), slices, blockIdx.x, gridDim.x);
      while (const Job job = scheduler.next()) {
        const auto [state, chunk] = unravel(job.problem, sums.size(0));
        f(state, chunk, job.tile, side.rows(side.chunks().begin + chunk));
      }
    };
    const auto produce = [&] {
      PipelineProducer stages(shared);
      for_each_job([&](int state, int chunk, int, Range rows) {
        const int start = starts ? starts.row(state)[{0, chunk}] : 0;
#pragma unroll 1
        for (int member = 0; member < group; ++member) {
          const auto [head, batch] = unravel(state * group + member, x.size(1));
#pragma unroll 1
          for (int row = rows.begin; row < rows.end; row += mma_rows) {
            stages.push(sizeof(Stage), start - row, [&](Stage& stage, arch::Barrier& done) {
              x.load(stage.tokens.view(), {batch, head, row, 0}, done);
              operands.load(stage.operands.view(), {batch, head, row - side.span().begin, 0}, done);
            });
          }
        }
      });
    };
    Roles::split(produce, [&](int) {
      PipelineConsumer<Shared> stages(shared);
      for_each_job([&](int state, int chunk, int slice, Range rows) {
        const int warp = warp_index() - warpgroup_threads / warp_threads;
        const auto [part, pair] = unravel(slice * Roles::consumer_warps + warp, warps_a_pair);
        const auto stored = sum(stages, uniform(group * ceil_div(rows.size(), mma_rows)),
                                pair_at(min(pair, S::pairs - 1)), part * run_length);
        if (pair < S::pairs) store(sums.matrix(state, chunk, pair), stored);
        __syncwarp();
      });
    });
  }

 private:
  // The features for one product are made while the product before it runs.
  static VIDRIAL_FN auto sum(PipelineConsumer<Shared>& stages, int steps, Pair pair, int first_w) {
    Sums sums[accumulators];
    for (Sums& each : sums) discard(each);
    for (int step = 0; step < steps; ++step) {
      stages.wait();
      TransposedBlock<typename S::T> high(stages.tile()->tokens.view(), pair.high);
      TransposedBlock<typename S::T> low(stages.tile()->tokens.view(), pair.low);
      // Their operands are 0, but 0 x NaN is NaN.
      if (const int count = stages.metadata(); count > 0) high.clear(count), low.clear(count);
      const auto operands = stages.tile()->operands.view().template first_cols<S::wide>();
      unroll<accumulators>([&](int i) {
        Features features = features_of(high, low, first_w + 2 * i);
        gemm_add(sums[i], features, operands.transposed(), step > 0);
        gemm_wait<1>();
        if (i == 0 && step > 0) stages.release_previous();
      });
      stages.advance();
    }
    for (Sums& each : sums) gemm_wait(each);
    stages.release_previous();

    Fragment<float, Stored> stored;
    unroll<Stored::values>([&](int value) {
      const auto [slot, i, odd, columns] = unravel(value, 2, accumulators, 2);
      stored.values[value] = sums[i].values[4 * columns + 2 * slot + odd];
    });
    return convert<bfloat16>(stored);
  }
};

}  // namespace vidrial::retention

// The GEMM's main loop for mma.sync, where a producer warp would take as many registers as any
// other. Every warp has a share in each load, and sums 64 x 64 of the output. It takes the policies
// that gemm.cuh explains.
#pragma once

#include <vidrial/matmul/epilogues.cuh>
#include <vidrial/matmul/operands.cuh>
#include <vidrial/matmul/workspace.cuh>

namespace vidrial::matmul {

template <class Config, class Operands, class Epilogue, class Products, class Scheduler>
struct MultistageGemm {
  using Stage = typename Operands::Stage;
  using Sums = Fragment<float, MmaPartition<16, 64>>[4];
  static constexpr int warps_across = Operands::b_lines / 64,
                       warps = Config::warpgroups * warps_across;
  static constexpr int threads = warps * warp_threads, blocks_per_sm = 8 / warps;
  using Workspace = SplitKWorkspace<Scheduler, warps, MmaPartition<16, 64>, 4>;

  struct Shared {
    Stage stages[Config::stages];
  };

  static constexpr void describe(Facts& facts) {
    facts.number("stage bytes", sizeof(Stage));
    Operands::describe(facts);
  }

  static VIDRIAL_FN void run(Shared& shared, Operands operands, Epilogue epilogue,
                             Products products, Workspace workspace) {
    const auto write = [&](const Task& task, auto& sums) {
      typename Epilogue::Shared none;
      write_live<Products>(epilogue, task, sums, none, 0);
    };
    products.validate();
    write_the_rest<Config>(epilogue, products, Worker::in_grid(warp_index(), warps));
    epilogue.start();
    Scheduler::for_each(products, [&](const Task& tile) {
      const bool is_split = Scheduler::splits_a_block && tile.parts > 1;
      if (is_split && lane_index() == 0) workspace.open(tile, threadIdx.x / warp_threads);
      __syncwarp();
      Sums sums = {};
      multiply(sums, shared, operands, tile,
               tile.corner.row + Tiles<Config>::rows <= products.rows &&
                   tile.corner.col + Config::cols <= products.cols);
      const Task task = tile.from(inset());
      if (!is_split) return unroll<4>([&](int i) { write(task.from({16 * i, 0}), sums[i]); });
      if constexpr (Scheduler::splits_a_block) {
        workspace.store_partial(sums, task, inset());
        workspace.reduce(task, inset(), write);
      }
    });
  }

 private:
  static constexpr int slices = Config::depth / mma_depth, warp_cols = Config::cols / warps_across;

  // Of the warp's part of a tile.
  static VIDRIAL_FN Place inset() {
    const auto [row, col] = unravel(threadIdx.x / warp_threads, Config::warpgroups);
    return {64 * row, warp_cols * col};
  }

  // The warp's operands for 16 of K, in blocks of 16 lines.
  struct Slice {
    uint32_t a[4][4], b[4][4];

    VIDRIAL_FN void load(const Stage& stage, int k) {
      const auto a_view = Operands::a_view(stage);
      const auto b_view = Operands::b_view(stage);
      const detail::BlockLoader<remove_const_t<decltype(a_view)>, true> of_a(a_view, inset().row);
      const detail::BlockLoader<remove_const_t<decltype(b_view)>, false> of_b(b_view, inset().col);
      // Where a tile of b holds two weights side by side, the warp takes its columns of each.
      const auto line = [](int i) {
        return 16 * i / warp_cols * Config::cols + 16 * i % warp_cols;
      };
      unroll<4>([&](int i) { of_a.load(a[i], 16 * i, k), of_b.load(b[i], line(i), k); });
    }

    // Down one column and up the next, so that each product reuses an operand of the last.
    VIDRIAL_FN void add_to(Sums& sums) const {
      unroll<8 * 4>([&](int step) {
        const int n = step / 4, m = n % 2 ? 3 - step % 4 : step % 4;
        arch::mma<typename Config::dtype>(sums[m].values + 4 * n, a[m], b[n / 2] + n % 2 * 2);
      });
    }
  };

  // Each slice is loaded while the one before it is multiplied, across the barrier too, and starts
  // a part of a later step's copies. Those past the end of K read nothing, so a step has no branch.
  static VIDRIAL_FN void multiply(Sums& sums, Shared& shared, const Operands& operands,
                                  const Task& task, bool whole_tile) {
    constexpr int ahead = Config::stages - 1;
    const auto copy = [&](int stage, int k, int slice, bool inside) {
      const CopyPart<threads, slices> part{slice, task.k.end, inside};
      operands.load(shared.stages[stage], task, k, part);
      if (slice == slices - 1) arch::commit_copies();
    };
#pragma unroll 1
    for (int stage = 0; stage < ahead; ++stage) {
      unroll<slices>([&](int i) { copy(stage, task.k.begin + stage * Config::depth, i, false); });
    }

    Slice held = {};
    int stage = 0, free = ahead, k = task.k.begin;
    const auto step = [&](bool inside) {
      arch::wait_for_copy_groups<ahead - 1>();
      __syncthreads();
      unroll<slices>([&](int i) {
        Slice next;
        next.load(shared.stages[stage], i * mma_depth);
        copy(free, k + ahead * Config::depth, i, inside);
        held.add_to(sums);
        held = next;
      });
      free = stage, stage = stage == ahead ? 0 : stage + 1, k += Config::depth;
    };
#pragma unroll 1
    while (whole_tile && k + Config::stages * Config::depth <= task.k.end) step(true);
#pragma unroll 1
    while (k < task.k.end) step(false);
    held.add_to(sums);
    sync_copies();
  }
};

}  // namespace vidrial::matmul

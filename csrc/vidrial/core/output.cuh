// The way of a warpgroup's accumulator into a (batch, head, row, column) tensor.
#pragma once

#include <vidrial/core/copy.cuh>
#include <vidrial/core/gemm.cuh>
#include <vidrial/core/tma.cuh>

namespace vidrial {

// Straight from registers. `Aligned` rows are multiples of 16 bytes.
template <class T, int Cols, bool Aligned>
struct DirectOutput {
  using Tensor = Global<T, 4, Aligned ? 8 : 1>;
  using Shared = Absent;

  static VIDRIAL_FN void wait() {}
  static VIDRIAL_FN void write(const Tensor& to, int batch, int head, int row,
                               const Accumulator<Cols>& x, Shared&, int /*warpgroup*/) {
    store(to.matrix(batch, head).from(row), widen(convert<T>(x)));
  }
};

// Through shared memory and TMA. Each warp sends off its own rows, so none waits for another.
template <class T, int Cols, int Warpgroups>
struct StagedOutput {
  static constexpr int warp_rows = 16, padded_cols = round_up(Cols, 32);
  using Tensor = Tma<T, 4, warp_rows, padded_cols>;
  using Tile = SharedTile<T, mma_rows, padded_cols>;
  using Shared = Tile[Warpgroups];

  // Call it before writing again, and before the kernel ends.
  static VIDRIAL_FN void wait() {
    arch::tma_wait_for_store_reads();
    __syncwarp();
  }

  static VIDRIAL_FN void write(const Tensor& to, int batch, int head, int row,
                               const Accumulator<Cols>& x, Shared& shared, int warpgroup) {
    const auto tile = shared[warpgroup].view();
    const int warp = warp_index() % (mma_rows / warp_rows);
    store(tile.template first_cols<Cols>(), convert<T>(x));
    arch::fence_shared_for_async();
    __syncwarp();
    if (arch::elect_one()) {
      to.store({batch, head, row + warp * warp_rows, 0}, tile.template row_group<warp_rows>(warp));
    }
  }
};

}  // namespace vidrial

// The way of a warpgroup's accumulator into a tensor. Both write whole groups of 32 columns, padded
// with zeros, as far as the tensor's edge.
#pragma once

#include <vidrial/core/copy.cuh>
#include <vidrial/core/gemm.cuh>
#include <vidrial/core/ragged_tma.cuh>

namespace vidrial {

// Straight from registers. `Aligned` rows are multiples of 16 bytes.
template <class T, int Rank, int Cols, bool Aligned>
struct DirectOutput {
  using Tensor = Global<T, Rank, !Aligned ? 1 : sizeof(T) == 4 ? 4 : 8>;
  using Shared = Absent;

  static VIDRIAL_FN const Tensor& global(const Tensor& tensor) { return tensor; }
  static VIDRIAL_FN void wait() {}
  template <class U, class P>
  static VIDRIAL_FN void write(const Tensor& to, const int (&corner)[Rank], const Fragment<U, P>& x,
                               Shared&, int /*warpgroup*/) {
    static_assert(sizeof(T) <= 4, "a DirectOutput has at most 32 bits");
    static_assert(is_same_v<U, float> && is_same_v<P, MmaPartition<P::rows, P::cols>>,
                  "a DirectOutput writes an Accumulator, which it converts itself");
    if constexpr (sizeof(T) <= 2) {
      store(to.matrix_at(corner), widen(convert<T>(x)));
    } else {  // a quad's pairs already fill a sector
      Fragment<T, MmaPartition<P::rows, round_up(P::cols, 32)>> padded = {};
      for_each_element<P>([&](Element e) { padded[e] = x[e]; });
      store(to.matrix_at(corner), padded);
    }
  }
};

// Through shared memory and TMA. Each warp sends off its own rows, so none waits for another.
template <class T, int Rank, int Cols, int Warpgroups, bool Ragged = false>
struct StagedOutput {
  static constexpr int warp_rows = 16, padded_cols = round_up(Cols, 32);
  using Tensor = MaybeRaggedTma<Ragged, T, Rank, warp_rows, padded_cols>;
  using Tile = SharedTile<T, mma_rows, padded_cols>;
  using Shared = Tile[Warpgroups];

  static VIDRIAL_FN auto global(const Tensor& tensor) { return tensor.global(); }

  // Call it before writing again, and before the kernel ends.
  static VIDRIAL_FN void wait() {
    arch::tma_wait_for_store_reads();
    __syncwarp();
  }

  // `to` is the Tensor, or rows_of it.
  template <class To, class U, class P>
  static VIDRIAL_FN void write(const To& to, const int (&corner)[Rank], const Fragment<U, P>& x,
                               Shared& shared, int warpgroup) {
    static_assert(is_same_v<Fragment<U, P>, Accumulator<Cols>>,
                  "a StagedOutput writes an Accumulator of its own Cols, which it converts itself");
    const auto tile = shared[warpgroup].view();
    const int warp = warp_index() % (mma_rows / warp_rows);
    store(tile.template first_cols<Cols>(), convert<T>(x));
    MmaFragment<T, 8> padding;
    fill(padding, T{});
    unroll<(padded_cols - Cols) / 8>(
        [&](int i) { store(tile.template col_group<8>(Cols / 8 + i), padding); });
    arch::fence_shared_for_async();
    __syncwarp();
    int own[Rank];
    unroll<Rank>([&](int dim) { own[dim] = corner[dim] + (dim == Rank - 2) * warp * warp_rows; });
    if (arch::elect_one()) to.store(own, tile.template row_group<warp_rows>(warp));
  }
};

}  // namespace vidrial

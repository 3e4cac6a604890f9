// A pass that finds the kind of each block of 64 x 64 for a traced mask_mod, within the blocks that
// a BlockMask lists if there is one. Bounds settle most blocks, and only the rest are evaluated.
#pragma once

#include <vidrial/attention/variants/mask_blocks.cuh>
#include <vidrial/pointwise/interval.cuh>

namespace vidrial::attention {

// For each row of a BlockMask's blocks, the columns of those of one kind. Both are broadcast where
// they have size 1, and may be None.
struct BlockList {
  const Global<const int, 3>& counts;
  const Global<const int, 4>& cols;

  static VIDRIAL_FN BlockList assemble(const Global<const int, 3>& counts,
                                       const Global<const int, 4>& cols) {
    return {counts, cols};
  }

  // The lanes of a warp share the calls of f(column).
  template <class F>
  VIDRIAL_FN void for_each(int batch, int head, int row, F&& f) const {
    if (!counts || !cols) return;
    const int count = min(counts.row(batch, head)[{0, row}], cols.size(3));
    for (int i = lane_index(); i < count; i += warp_threads) f(cols.matrix(batch, head)[{row, i}]);
  }
};

template <class Config>
struct MaskModBlocks {
  using Function = typename Config::mask_mod;
  using Interval = pointwise::Interval;
  // A thread block takes side x side blocks of the mask, one for each thread.
  static constexpr int side = 16, threads = side * side, warps = threads / warp_threads;
  static constexpr bool starts_early = true;
  static constexpr int mixed = keeps | alters;

  struct Shared {
    // Of the function's values that depend on the query alone, and on the key alone.
    Interval of_queries[side][Function::query_values], of_keys[side][Function::key_values];
    int kinds[threads];
  };

  // The BlockMask's own blocks are `height` x `width` of ours.
  static VIDRIAL_FN void run(Shared& shared, Global<unsigned char, 4> kinds, int queries, int keys,
                             BlockList partial, BlockList full, int height, int width,
                             Function function) {
    const auto [across, down, head, batch] = unravel(blockIdx.x, ceil_div(kinds.size(3), side),
                                                     ceil_div(kinds.size(2), side), kinds.size(1));
    const Place first{down * side, across * side};
    const auto query_at = [&](int row, int i) {
      return min((first.row + row) * mask_block + i, queries - 1);
    };
    const auto key_at = [&](int col, int i) {
      return min((first.col + col) * mask_block + i, keys - 1);
    };
    shared.kinds[threadIdx.x] = height ? alters : mixed;
    __syncthreads();
    arch::wait_for_earlier_kernels();

    for (int i = warp_index(); i < side; i += warps) {
      bound(shared.of_queries[i],
            [&](int j) { return function.of_query(batch, head, query_at(i, j), 0); });
      bound(shared.of_keys[i],
            [&](int j) { return function.of_key(batch, head, 0, key_at(i, j)); });
      if (!height || first.row + i >= kinds.size(2)) continue;
      const auto mark = [&](const BlockList& list, int kind) {
        list.for_each(batch, head, (first.row + i) / height, [&](int64_t listed) {
          for (int64_t col = max(listed * width - first.col, int64_t(0));
               col < min((listed + 1) * width - first.col, int64_t(side)); ++col)
            atomicExch(&shared.kinds[i * side + col], kind);
        });
        __syncwarp();
      };
      mark(partial, mixed), mark(full, keeps);
    }
    __syncthreads();

    // Blocks on a diagonal go to different warps.
    const auto [col, row] = unravel(lane_index() * warps + warp_index(), side);
    const auto own = kinds.matrix(batch, head).from(first.row, first.col);
    int kind = own.contains({row, col}) ? shared.kinds[row * side + col] : alters;
    if (kind == mixed) {
      const Interval kept = function.bounds(shared.of_queries[row], shared.of_keys[col]);
      kind = (kept.high > 0) * keeps | (kept.low < 1) * alters;
    }
    for (uint32_t open = lanes_where(kind == mixed); open; open &= open - 1) {
      const int lane = __ffs(open) - 1;
      const Place block{__shfl_sync(~0u, row, lane), __shfl_sync(~0u, col, lane)};
      const int found = evaluate([&](int i, int j) {
        return function(batch, head, query_at(block.row, i), key_at(block.col, j));
      });
      if (lane_index() == lane) kind = found;
    }
    if (own.contains({row, col})) own[{row, col}] = kind;
  }

 private:
  // A warp finds the range of each of the values over a block's side.
  template <int Count, class F>
  static VIDRIAL_FN void bound(Interval (&ranges)[Count], F&& values_at) {
    const auto first = values_at(lane_index()), second = values_at(lane_index() + warp_threads);
    unroll<Count>([&](int i) {
      Interval range = pointwise::interval::hull(first[i], second[i]);
      unroll<5>([&](int bit) {
        range = pointwise::interval::hull(range, {__shfl_xor_sync(~0u, range.low, 1 << bit),
                                                  __shfl_xor_sync(~0u, range.high, 1 << bit)});
      });
      if (lane_index() == 0) ranges[i] = range;
    });
  }

  // A warp takes four rows at a time, the first and the last ones first, until it has seen both.
  template <class F>
  static VIDRIAL_FN int evaluate(F&& is_kept) {
    int kind = 0;
    for (int i = 0; i < mask_block / 2 && kind != mixed; i += 2) {
      unroll<8>([&](int j) {
        const int row = j & 2 ? mask_block - 1 - i - j % 2 : i + j % 2;
        kind |= is_kept(row, lane_index() + j / 4 * warp_threads) ? keeps : alters;
      });
      kind = __reduce_or_sync(~0u, unsigned(kind));
    }
    return kind;
  }
};

}  // namespace vidrial::attention

// A traced mask_mod for decode: a pass that lists the tiles in which it keeps something, and the
// policy that visits those. A tile of keys is one block of the mask, or a part of one.
#pragma once

#include <vidrial/attention/variants/mask_blocks.cuh>
#include <vidrial/core/fragment.cuh>

namespace vidrial::attention {

// One block for each sequence.
template <class Config>
struct ListKeyTiles {
  static constexpr int threads = warp_threads * warp_threads;
  static constexpr bool starts_early = true;

  struct Shared {
    int counts[warp_threads];
  };

  // A row of `lists` has the number of tiles that any head keeps, then those tiles, then zeros.
  static VIDRIAL_FN void run(Shared& shared, BlockKinds kinds, Global<int, 2> lists) {
    arch::wait_for_earlier_kernels();
    const auto list = lists.row(blockIdx.x);
    const int tiles = kinds.size(3);
    int count = 0;
    for (int tile = threadIdx.x; tile - int(threadIdx.x) < tiles; tile += threads) {
      int kind = 0;
      for (int head = 0; head < kinds.size(1) && tile < tiles; ++head)
        kind |= kinds.matrix(blockIdx.x, head)[{0, tile}];
      const uint32_t kept = lanes_where(kind & keeps);
      if (lane_index() == 0) shared.counts[threadIdx.x / warp_threads] = __popc(kept);
      __syncthreads();
      const int of_warp = shared.counts[lane_index()];
      const int before = __reduce_add_sync(~0u, lane_index() < warp_index() ? of_warp : 0);
      const int place = count + before + __popc(kept & (1u << lane_index()) - 1);
      if (kind & keeps) list[{0, 1 + place}] = tile;
      count += __reduce_add_sync(~0u, of_warp);
      __syncthreads();
    }
    for (int place = count + threadIdx.x; place < tiles; place += threads) list[{0, 1 + place}] = 0;
    if (threadIdx.x == 0) list[{0, 0}] = count;
  }
};

template <class Function, int KeyTile>
struct KeyMaskMod {
  static_assert(mask_block % KeyTile == 0);
  const Global<const int, 2>& lists;
  MaskMod<Function> mod;

  static VIDRIAL_FN KeyMaskMod assemble(const Global<const int, 2>& lists, MaskMod<Function> mod) {
    return {lists, mod};
  }

  VIDRIAL_FN Range narrow(int /*batch*/, Range keys) const { return keys; }
  VIDRIAL_FN int visited(int batch, int /*end*/) const {
    return lists.row(batch)[{0, 0}] * mask_block;
  }
  VIDRIAL_FN int key_at(int batch, int place) const {
    const int within = KeyTile < mask_block ? place % mask_block : 0;
    return lists.row(batch)[{0, 1 + place / mask_block}] * mask_block + within;
  }

  // Where this thread's rows of folded heads have their kinds.
  template <class P>
  VIDRIAL_FN auto rows(int batch, Range heads, int /*queries*/) const {
    PerRow<const unsigned char*, P> starts;
    for_each_row<P>([&](Element e) {
      starts[e] = mod.kinds.matrix(batch, heads.begin + place_of<P>(e).row % heads.size()).origin;
    });
    return starts;
  }

  template <class P>
  VIDRIAL_FN auto fetch(const PerRow<const unsigned char*, P>& starts, int col) const {
    PerRow<int, P> kinds;
    for_each_row<P>([&](Element e) { kinds[e] = starts[e][col / mask_block]; });
    return kinds;
  }

  template <class P, class Tile>
  VIDRIAL_FN void apply(Fragment<float, P>& scores, const PerRow<int, P>& kinds,
                        const Tile& tile) const {
    int all = 0;
    for_each_row<P>([&](Element e) { all |= kinds[e]; });
    if (!any_lane(all & alters)) return;
    for_each_element<P>([&](Element e) {
      const bool kept =
          kinds[e] == keeps | (kinds[e] != alters & mod(tile.template position<P>(e)));
      scores[e] = kept ? scores[e] : -infinity;
    });
  }
};

}  // namespace vidrial::attention

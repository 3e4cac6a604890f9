// Operands of float32 for WGMMA, which truncates them to TF32 and takes only a K-major b. So the
// consumers rewrite each tile of b where it lies, a step ahead, and `a` goes through registers.
#pragma once

#include <vidrial/matmul/operands.cuh>

namespace vidrial::matmul {

template <class Config>
struct Tf32WgmmaTiles : PlainTiles<Config> {
  using Plain = PlainTiles<Config>;
  using Sums = typename Plain::Sums;
  static constexpr int depth = Config::depth, warpgroups = Config::warpgroups;
  static constexpr bool splits = !Config::tf32;  // each operand into a big and a small part
  using KMajor = SharedTile<float, Config::cols, depth>;
  static_assert(depth == 32 && warpgroups <= 2 && Config::cols % (64 * warpgroups) == 0);

  struct WithSmall : Plain::Stage {
    static constexpr int loaded_bytes = sizeof(typename Plain::Stage);
    KMajor small;

    VIDRIAL_FN const WithSmall* view() const { return this; }
  };
  using Stage = conditional_t<splits, WithSmall, typename Plain::Stage>;

  // One warpgroup rewrites and adds under the other's products. Each turn also tells it that the
  // other has rewritten its half of the tile.
  template <class Reader>
  static VIDRIAL_FN void multiply(Sums& sums, Reader& stages, int warpgroup, Range k) {
    Sums part = sums = {};  // the tensor cores truncate their sums, so they get short ones
    int left = uniform(k.size());
    if (left == 0) return;
    const bool compensates = left > longest_plain_sum;
    Reader ahead = stages;
    rewrite_next(ahead, warpgroup, left);
    const PingPong<warpgroups, first_barrier> ping_pong(warpgroup);
#pragma unroll 1
    for (; left > 0; left -= depth) {
      if (left > depth) rewrite_next(ahead, warpgroup, left - depth);
      const Stage& stage = *stages.tile();
      Parts a[slices];
      load_a(a, Plain::a_view(stage).template row_group<mma_rows>(warpgroup), left);
      if constexpr (warpgroups == 1) sync_warpgroup(0);
      ping_pong.wait();
      start(splits ? part : sums, a, stage, compensates);
      if (warpgroup == 0 || left > depth) ping_pong.arrive();
      gemm_wait(splits ? part : sums);
      stages.pop();
      if constexpr (splits) {
        if (compensates) add_compensated(sums, part);
        else for_each_element<typename Sums::Partition>([&](Element e) { sums[e] += part[e]; });
      }
    }
  }

 private:
  static constexpr int slices = depth / 8, first_barrier = 2;  // Gemm has the one before
  static constexpr int longest_plain_sum = 4096;
  using Parts = detail::Tf32Parts<4>;

  // An infinity becomes a small part beside a big one of 1, so that it meets only big parts.
  static VIDRIAL_FN Parts parts_of(const uint32_t* words) {
    Parts x;
    unroll<4>([&](int i) {
      const float value = __uint_as_float(words[i]);
      x.big[i] = detail::round_to_tf32(words[i]);
      if (splits) x.big[i] &= fabsf(value) < infinity ? 0xffffe000 : 0xbf800000;
      x.small[i] = __float_as_uint(value - __uint_as_float(x.big[i]));
    });
    return x;
  }

  // Past the `live` K, TMA loads whatever is there. Zero times NaN is NaN, so both operands lose
  // it.
  template <class View>
  static VIDRIAL_FN void load_a(Parts* a, View view, int live) {
    const detail::Tf32Loader<View, true, false> loader(view);
    uint32_t words[slices][4];
    unroll<slices>([&](int slice) { loader.load(words[slice], 0, 8 * slice); });
    if (live < depth) {
      unroll<depth / 2>([&](int i) {
        if (i / 2 * 4 + lane_index() % 4 >= live) words[i / 4][i % 4] = 0;
      });
    }
    unroll<slices>([&](int slice) { a[slice] = parts_of(words[slice]); });
  }

  // A square of 32 x 32 has the same bytes in either order. Each thread takes 4 x 4 of it, along
  // diagonals that keep both its reads and its writes free of bank conflicts.
  template <class Reader>
  static VIDRIAL_FN void rewrite_next(Reader& stages, int warpgroup, int live) {
    constexpr int share = Config::cols / warpgroups, squares = share / 64;
    stages.wait();
    const Stage& stage = *stages.tile();
    stages.advance();
    const auto [line, diagonal, square] = unravel(threadIdx.x % warpgroup_threads, 8, 8);
    const int n = warpgroup * share + 32 * square + 4 * line, k = 4 * (line ^ diagonal);
    const auto at = [](auto view, int row, int col, int j) {
      const uint32_t first = view.address_from_eighth_line(row, col);
      return static_cast<uint32_t*>(__cvta_shared_to_generic(first + view.bytes_to(64 * j, 0)));
    };

    uint32_t words[squares][4][4];
    unroll<squares * 4>([&](int step) {
      const int j = step / 4, i = step % 4, down = Config::transposed_b ? 0 : i;
      uint32_t four[4];
      detail::read_vector<4>(four, at(Plain::b_view(stage), n + down, k + i - down, j));
      unroll<4>([&](int l) { (Config::transposed_b ? words[j][l][i] : words[j][i][l]) = four[l]; });
    });
    if (live < depth) {
      unroll<squares * 16>([&](int i) {
        if (k + i % 4 >= live) words[i / 16][i / 4 % 4][i % 4] = 0;
      });
    }
    if constexpr (Config::transposed_b) sync_warpgroup(warpgroup);
    unroll<squares * 4>([&](int step) {
      const int j = step / 4, i = step % 4;
      const Parts x = parts_of(words[j][i]);
      detail::write_vector<4>(at(big_of(stage), n + i, k, j), x.big);
      if constexpr (splits) detail::write_vector<4>(at(stage.small.view(), n + i, k, j), x.small);
    });
    arch::fence_shared_for_async();
  }

  static VIDRIAL_FN typename KMajor::View big_of(const Stage& stage) {
    return {stage.b.view().origin};
  }

  // The small terms go first.
  static VIDRIAL_FN void start(Sums& c, Parts* a, const Stage& stage, bool keeps_part) {
    const auto add = [&](uint32_t* words, auto b, int slice, bool keep = true) {
      const uint64_t descriptor = detail::descriptor_of(b).at(b.bytes_to(0, 8 * slice));
      arch::Wgmma<Config::cols>::template from_registers<float, false>(c.values, words, descriptor,
                                                                       keep);
    };
    unroll<slices * 4>([&](int i) {
      arch::pin(a[i / 4].big[i % 4]);
      if (splits) arch::pin(a[i / 4].small[i % 4]);
    });
    pin(c);
    arch::wgmma_begin();
    if constexpr (splits) {
      unroll<slices>([&](int i) {
        add(a[i].small, big_of(stage), i, keeps_part || i > 0),
            add(a[i].big, stage.small.view(), i);
      });
    }
    unroll<slices>([&](int i) { add(a[i].big, big_of(stage), i); });
    arch::wgmma_commit();
  }
};

}  // namespace vidrial::matmul

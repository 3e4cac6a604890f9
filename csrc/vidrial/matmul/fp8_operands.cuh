// Operands of e4m3 with their scales. Hopper's FP8 accumulator is short, so the tensor cores sum
// one block of K at a time, which is then promoted: scaled, and added in float32. Both operands are
// K-major. The sums leave fully scaled, so any epilogue and any scheduler can follow.
#pragma once

#include <vidrial/matmul/fp8_scales.cuh>
#include <vidrial/matmul/operands.cuh>

namespace vidrial::matmul {

// A tile of b holds so many Weights side by side.
template <class Config, int Weights = 1>
struct Fp8Operands {
  static constexpr int rows = Tiles<Config>::block_rows, cols = Config::cols, depth = Config::depth;
  static constexpr int weight_cols = cols / Weights, blocks = depth / scale_block;
  static constexpr int b_run = Config::one_b_scale
                                   ? weight_cols
                                   : cute::gcd(weight_cols, cute::max(Config::b_block_lines, 1));

  // TMA is slow past a tensor's edge, so a short `a` fills only the top of its tile. The other
  // rows' sums lie past the output's edge.
  static constexpr int loaded_rows =
      Config::short_rows ? cute::min(Config::short_rows, rows) : rows;

  using A = Operand<float8_e4m3, loaded_rows, scale_block>;
  using B = Operand<float8_e4m3, weight_cols, scale_block>;
  using AScales = StageScales<rows, depth, Config::a_block_lines>;
  using BScales = StageScales<cols, depth, Config::b_block_lines, b_run>;
  using Sums = Accumulator<cols>;

  struct Stage {
    SharedTile<float8_e4m3, rows, depth> a;
    SharedTile<float8_e4m3, cols, depth> b;
    AScales a_scales;
    BScales b_scales;

    VIDRIAL_FN const Stage* view() const { return this; }
  };

  struct Weight {
    const typename B::Tensor& values;
    const ScaleTensor& scales;

    static VIDRIAL_FN Weight assemble(const typename B::Tensor& values, const ScaleTensor& scales) {
      return {values, scales};
    }
  };

  const typename A::Tensor& a;
  const ScaleTensor& a_scales;
  Weight b[Weights];

  VIDRIAL_FN void prefetch_maps() const {
    a.prefetch_map();
    unroll<Weights>([&](int i) { b[i].values.prefetch_map(); });
  }

  // Of the caller's b.
  VIDRIAL_FN void prefetch(const Task& task, int k) const {
    unroll<Weights * blocks>([&](int i) {
      const int at = k + i / Weights * scale_block;
      if constexpr (Config::transposed_output) A::prefetch(a, task.batch, task.corner.row, at);
      else B::prefetch(b[i % Weights].values, task.batch, task.corner.col, at);
    });
  }

  // The scales may have any strides, so the whole warp copies them. Those that serve all of K come
  // with the last step.
  template <class Writer>
  VIDRIAL_FN void push(Writer& stages, const Task& task) const {
    const int first = first_step(task.k);
    typename AScales::template Copier<> of_a;
    typename BScales::template Copier<Weights> of_b[Weights];
    const auto start = [&](bool by_block) {
      if (AScales::by_block == by_block) of_a.start(a_scales, task.batch, task.corner.row, first);
      if (BScales::by_block != by_block) return;
      unroll<Weights>(
          [&](int i) { of_b[i].start(b[i].scales, task.batch, task.corner.col, first); });
    };
    const auto copy = [&](bool by_block, Stage& stage, int live) {
      if (AScales::by_block == by_block) of_a.copy_step(stage.a_scales, a_scales, live);
      if (BScales::by_block != by_block) return;
      unroll<Weights>([&](int i) { of_b[i].copy_step(stage.b_scales, b[i].scales, live, i); });
    };

    start(true);
#pragma unroll 1
    for (int k = first; k < task.k.end; k += depth) {
      stages.push_together(loaded_bytes, {}, [&](Stage& stage, arch::Barrier& done) {
        if (!Arch::has_tma || arch::elect_one()) load_tiles(stage, task, k, done);
        const int live = task.k.end - k;
        copy(true, stage, live);
        if (live <= depth) start(false), copy(false, stage, live);
        if (Arch::has_tma && (any_by_block || live <= depth)) arch::hold_for_copies(done);
      });
    }
  }

  static VIDRIAL_FN void start(int warpgroup) {
    if (ping_pong && warpgroup == 1) pass_turn(warpgroup);
  }

  // Registers hold the sums and one part: a step's products for all the columns, or for half of a
  // wide tile's. While a warpgroup promotes its part the tensor cores have the other's, which
  // leaves time for little else. So the wait for the next stage comes before the wait for a part.
  template <class Reader>
  static VIDRIAL_FN void multiply(Sums& sums, Reader& stages, int warpgroup, Range range) {
    const Range live{uniform(range.begin), uniform(range.end)};
    Scaling<true> factors[blocks];
    const auto acquire = [&](int k) {
      stages.wait();
      const Stage& stage = *stages.tile();
      if ((Config::live_k && k + depth > live.end) || (Config::along_k && k < live.begin))
          [[unlikely]] {
        zero_outside(stage, {live.begin - k, live.end - k});
      }
      unroll<blocks>(
          [&](int i) { factors[i].load(stage.a_scales, stage.b_scales, warpgroup * mma_rows, i); });
    };

    fill(sums, 0.f);
    if (live.size() > 0) {
      Part part;
      int k = first_step(live);
      acquire(k);
      part.start(*stages.tile(), warpgroup, 0, factors);
#pragma unroll 1
      while (true) {
        if constexpr (parts == 2) {
          part.wait(), part.promote(sums, 0);
          part.start(*stages.tile(), warpgroup, 1, factors);
        }
        stages.advance();
        if ((k += depth) >= live.end) break;
        acquire(k);
        part.wait();
        stages.release_previous();
        part.promote(sums, parts - 1);
        part.start(*stages.tile(), warpgroup, 0, factors);
      }
      part.wait(), part.promote(sums, parts - 1);

      const Stage& last = *stages.previous_tile();
      Scaling<false> for_all_of_k;
      for_all_of_k.load(last.a_scales, last.b_scales, warpgroup * mma_rows);
      for_each_element<P>([&](Element e) { sums[e] *= for_all_of_k[e]; });
      stages.release_previous();
    }
  }

  static constexpr void describe(Facts& facts) {
    facts.layout<decltype(Stage::a)>("a");
    facts.layout<decltype(Stage::b)>("b");
  }

 private:
  using P = typename Sums::Partition;
  template <bool ByBlock>
  using Scaling = Factors<P, AScales, BScales, ByBlock>;
  static constexpr int loaded_bytes = (loaded_rows + cols) * depth;
  static constexpr bool any_by_block = AScales::by_block || BScales::by_block;
  static constexpr int zeroed = 2, first_turn = 3;  // named barriers. Gemm has the one before.
  static constexpr bool ping_pong = Arch::has_wgmma && Config::warpgroups == 2;
  static constexpr int parts = cols > 192 ? 2 : 1, part_cols = cols / parts;

  class Part {
   public:
    VIDRIAL_FN Part() {
      unroll<blocks>([&](int i) { discard(products[i]); });
    }

    // Left alone, two warpgroups fall into step, and the tensor cores idle while both promote. So
    // they ping-pong. A turn passes halfway through its products, for passing it takes time.
    VIDRIAL_FN void start(const Stage& stage, int warpgroup, int index,
                          const Scaling<true>* given) {
      constexpr int pieces = cute::max(blocks, ping_pong ? 2 : 1), piece = depth / pieces;
      const auto a = stage.a.view().template row_group<mma_rows>(warpgroup);
      const auto b = stage.b.view().template row_group<part_cols>(index);
      if (ping_pong) arch::named_barrier_wait(first_turn + warpgroup, 2 * warpgroup_threads);
      unroll<pieces>([&](int i) {
        // With `gemm`, ptxas would start in other registers before the promotion ends, and spill.
        gemm_add(products[i * piece / scale_block], a.template col_group<piece>(i),
                 b.template col_group<piece>(i), i * piece % scale_block > 0);
        if (ping_pong && i == pieces / 2 - 1) pass_turn(warpgroup);
      });
      unroll<blocks>([&](int i) { factors[i] = given[i]; });
    }

    VIDRIAL_FN void wait() {
      unroll<blocks>([&](int i) { gemm_wait(products[i]); });
    }

    VIDRIAL_FN void promote(Sums& sums, int index) const {
      using Own = typename Accumulator<part_cols>::Partition;
      unroll<blocks>([&](int i) {
        for_each_element<Own>([&](Element e) {
          const Element in_sums{index * Own::values + e.value, e.slot};
          sums[in_sums] += products[i][e] * factors[i][in_sums];
        });
      });
    }

   private:
    Accumulator<part_cols> products[blocks];
    Scaling<true> factors[blocks];
  };

  static VIDRIAL_FN void pass_turn(int warpgroup) {
    arch::named_barrier_arrive(first_turn + 1 - warpgroup, 2 * warpgroup_threads);
  }

  // A group may begin anywhere in K, but neither a load nor a block of scales can.
  static VIDRIAL_FN int first_step(Range k) {
    return Config::along_k ? unsigned(k.begin) / scale_block * scale_block : k.begin;
  }

  VIDRIAL_FN void load_tiles(Stage& stage, const Task& task, int k, arch::Barrier& done) const {
    unroll<blocks>([&](int block) {
      const int at = k + block * scale_block;
      const auto from_line = [&](auto view, int line) {
        return view.origin + view.bytes_to(line, block * scale_block);
      };
      A::load(a, {from_line(stage.a.view(), 0)}, task.batch, task.corner.row, at, done, task.of_a);
      unroll<Weights>([&](int i) {
        B::load(b[i].values, {from_line(stage.b.view(), i * weight_cols)}, task.batch,
                task.corner.col, at, done, task.of_b);
      });
    });
  }

  // Outside the live K, TMA loads whatever is there. Zero times NaN is NaN, so both operands lose
  // it. Each thread keeps to the same 16 bytes of its lines.
  static VIDRIAL_FN void zero_outside(const Stage& stage, Range live) {
    constexpr int threads = Config::warpgroups * warpgroup_threads, together = threads * 16 / depth;
    const auto own = unravel(threadIdx.x % threads, depth / 16);
    const int k = 16 * own[0];
    uint32_t kept[4] = {};
    unroll<16>([&](int i) {
      if (live.begin <= k + i && k + i < live.end) kept[i / 4] |= 0xffu << i % 4 * 8;
    });
    const auto zero = [&](auto view) {
#pragma unroll 1
      for (int line = own[1]; line < view.rows; line += together) {
        uint32_t words[4], *at = detail::shared_pointer<uint32_t>(view, {line, k});
        detail::read_vector<4>(words, at);
        unroll<4>([&](int i) { words[i] &= kept[i]; });
        detail::write_vector<4>(at, words);
      }
    };
    zero(stage.a.view()), zero(stage.b.view());
    arch::fence_shared_for_async();
    arch::named_barrier_wait(zeroed, threads);
  }
};

template <class Config>
struct TwoFp8Matrices : Fp8Operands<Config> {
  using Base = Fp8Operands<Config>;
  static VIDRIAL_FN TwoFp8Matrices assemble(const typename Base::A::Tensor& a,
                                            const ScaleTensor& a_scales, typename Base::Weight b) {
    return {{a, a_scales, {b}}};
  }
};

template <class Config>
struct Fp8GateAndUp : Fp8Operands<Config, 2> {
  using Base = Fp8Operands<Config, 2>;
  static VIDRIAL_FN Fp8GateAndUp assemble(const typename Base::A::Tensor& a,
                                          const ScaleTensor& a_scales, typename Base::Weight gate,
                                          typename Base::Weight up) {
    return {{a, a_scales, {gate, up}}};
  }
};

}  // namespace vidrial::matmul

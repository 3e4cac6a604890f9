// The GEMM with NVFP4 weights as its `a`, and the activations on the tensor cores' narrow side. It
// is the plain, the grouped and the dual product.
#pragma once

#include <vidrial/matmul/gemm.cuh>
#include <vidrial/nvfp4/expansion.cuh>
#include <vidrial/nvfp4/tile_scheduler.cuh>

namespace vidrial::nvfp4 {

template <class Config>
struct Operands {
  using T = typename Config::dtype;
  using Task = matmul::Task;
  using L = Lines<Config>;
  static constexpr int depth = Config::depth;
  static constexpr int scale_cols = cute::max(32, depth / block);  // no tile is narrower
  static_assert(depth % 128 == 0 && scale_cols * block % depth == 0);

  using Codes = Tma<const Byte, 3, L::in_tile, depth / 2>;
  using Scales = Tma<const Byte, 3, L::in_tile, scale_cols>;
  using Activations = Tma<const T, 2, Config::cols, depth>;
  using Sums = Accumulator<Config::mma_m * Config::cols>;  // the groups of rows, side by side

  struct Stage {
    typename Codes::Tile codes[L::weights];
    typename Activations::Tile activations;
    typename Scales::Tile scales[L::weights];

    VIDRIAL_FN const Stage* view() const { return this; }
  };

  struct Weight {
    const Codes& codes;
    const Scales& scales;

    static VIDRIAL_FN Weight assemble(const Codes& codes, const Scales& scales) {
      return {codes, scales};
    }
  };

  struct NoWeight {
    static VIDRIAL_FN NoWeight assemble(Global<const Byte, 3>) { return {}; }
  };
  using Second = conditional_t<Config::dual, Weight, NoWeight>;

  const Activations& activations;
  Weight first;
  Second second;

  static VIDRIAL_FN Operands assemble(const Activations& activations, Weight first, Second second) {
    return {activations, first, second};
  }

  VIDRIAL_FN void prefetch_maps() const {
    activations.prefetch_map();
    for_each_weight([](Weight w, int) { w.codes.prefetch_map(), w.scales.prefetch_map(); });
  }

  VIDRIAL_FN void prefetch(const Task& task, int k) const {
    for_each_weight([&](Weight w, int) {
      w.codes.prefetch({task.batch, line_of(task), k / 2});
      w.scales.prefetch({task.batch, line_of(task), scale_col(k)});
    });
  }

  VIDRIAL_FN void load(Stage& stage, const Task& task, int k, arch::Barrier& done) const {
    for_each_weight([&](Weight w, int i) {
      w.codes.load(stage.codes[i].view(), {task.batch, line_of(task), k / 2}, done, task.of_a);
      w.scales.load(stage.scales[i].view(), {task.batch, line_of(task), scale_col(k)}, done);
    });
    activations.load(stage.activations.view(), {task.corner.col, k}, done);
  }

  // Past K all the tiles hold zeros.
  template <class Reader>
  static VIDRIAL_FN void multiply(Sums& sums, Reader& stages, int warpgroup, Range range) {
    using Expansion =
        conditional_t<Config::cols <= 16 * Config::mma_m, Shuffled<T, Config::mma_m>, InOrder<T>>;
    const int line = L::first(warpgroup * mma_rows);
    fill(sums, 0.f);
    for (int k = uniform(range.begin), end = uniform(range.end); k < end; k += depth) {
      stages.wait();
      const Stage& stage = *stages.tile();
      const int first_scale = depth < scale_cols * block ? unsigned(k) / block % scale_cols : 0;
      Expansion::add(sums, OwnLines{stage, line, first_scale}, stage.activations.view());
      stages.pop();
    }
  }

  static constexpr void describe(Facts& facts) {
    facts.layout<typename Codes::Tile>("codes");
    facts.layout<typename Scales::Tile>("scales");
    facts.layout<typename Activations::Tile>("activations");
  }

 private:
  // A thread's part of a stage. Each read is at its `own` column plus a constant `step`.
  struct OwnLines {
    const Stage& stage;
    int line, first_scale;

    template <class Word>
    VIDRIAL_FN Word codes(int group, int slot, int own, int step) const {
      return read<Word>(stage.codes[slot % L::weights].view(), {line, own},
                        {L::offset(group, slot), step});
    }
    template <class Word>
    VIDRIAL_FN Word scales(int group, int slot, int own, int step) const {
      return read<Word>(stage.scales[slot % L::weights].view(), {line, first_scale + own},
                        {L::offset(group, slot), step});
    }
  };

  static VIDRIAL_FN int line_of(const Task& task) { return task.corner.row / L::weights; }
  static VIDRIAL_FN int scale_col(int k) { return k / block / scale_cols * scale_cols; }

  template <class F>
  VIDRIAL_FN void for_each_weight(F&& f) const {
    f(first, 0);
    if constexpr (Config::dual) f(second, 1);
  }
};

// Writes the transpose of the sums, with their global scales, and then a bias or an activation.
template <class Config>
struct Epilogue {
  using L = Lines<Config>;
  using T = conditional_t<Config::float_output, float, typename Config::dtype>;
  using Bias = conditional_t<Config::float_bias, float, typename Config::dtype>;
  using Shared = Absent;
  // The activation of a dual product, or else a bias for each expert, or None.
  using Last = conditional_t<Config::dual, typename Config::function, Global<const Bias, 2>>;
  const Global<T, 3>& out;
  GlobalScales scales;
  Last last;
  float2 of_first_expert;

  static VIDRIAL_FN Epilogue assemble(const Global<T, 3>& out, GlobalScales scales, Last last) {
    return {out, scales, last};
  }
  VIDRIAL_FN auto global() const { return out; }
  VIDRIAL_FN void start() { of_first_expert = scales.of_weights(0); }  // long before its use
  static VIDRIAL_FN void finish() {}

  // Each optional input has one branch, and no store has any: with a short K this time counts.
  template <class P>
  VIDRIAL_FN void write(const matmul::Task& task, Fragment<float, P>& sums, Shared&, int) const {
    const float2 scale = task.batch ? scales.of_weights(task.batch) : of_first_expert;
    const int line = L::first(task.corner.row), row = task.corner.col + P::origin().col;
    auto all = out.matrix(0);
    all.rows = task.live_end.col, all.col_stride = 1;
    const auto own = all.from(row, line);

    // Calls f(the sum, its place in `own`, its slot).
    const auto for_each_sum = [&](auto&& f) {
      for_each_element<P>([&](Element e) {
        const int col = P::offset(e.value).col;
        f(sums[e], Place{col % Config::cols, L::offset(col / Config::cols, e.slot)}, e.slot);
      });
    };
    for_each_sum(
        [&](float& x, Place, int slot) { x *= (slot ? scale.y : scale.x) * (1 << headroom_bits); });
    if (scales.rows) for_each_sum([&](float& x, Place p, int) { x *= scales.of_row(row + p.row); });
    if constexpr (Config::dual) {
      for_each_element<P>([&](Element e) {
        if (e.slot == 0) sums[e] = last(sums[e]).value * sums.values[e.value + 2];
      });
    } else if (last) {
      for_each_sum([&](float& x, Place p, int) {
        x += float(last.matrix()[{task.batch, min(line + p.col, all.cols - 1)}]);
      });
    }
    for_each_sum([&](float x, Place p, int slot) {
      const T value = T(x);
      T* const to = &own[{p.row, 0}] + p.col;
      if (slot < 2 / L::weights && own.contains(p)) *to = value;
    });
  }
};

template <class C>
using Matmul = matmul::Gemm<C, Operands<C>, Epilogue<C>, Experts, Scheduler<C>, true>;

}  // namespace vidrial::nvfp4

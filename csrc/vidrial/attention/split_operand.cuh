// Writes two float32 tensors as the bfloat16 parts of core/split.cuh, one batch after another.
#pragma once

#include <vidrial/core.cuh>

namespace vidrial::attention {

template <class Config>
struct SplitOperand {
  using P = RowMajorPartition<64, 32, 32, 8, 4>;
  static constexpr int threads = P::threads, vector = Config::aligned ? P::run : 1;
  static constexpr bool starts_early = true;
  using Input = Global<const float, 4, vector>;
  using Output = Global<bfloat16, 4, vector>;

  // The two differ only in their last dimension.
  static VIDRIAL_FN void run(const Input& a, const Input& b, const Output& a_parts,
                             const Output& b_parts, const Integers<1>& lengths) {
    const int a_tiles = ceil_div(a.size(3), P::cols);
    const auto [across, head, down, batch] =
        unravel(blockIdx.x, a_tiles + ceil_div(b.size(3), P::cols), a.size(1),
                ceil_div(a.size(2), P::rows));
    arch::wait_for_earlier_kernels();
    if (down * P::rows >= lengths.live_size(batch, a.size(2))) return;
    if (across < a_tiles) write(a_parts, a, batch, head, {down * P::rows, across * P::cols});
    else write(b_parts, b, batch, head, {down * P::rows, (across - a_tiles) * P::cols});
  }

 private:
  static VIDRIAL_FN void write(const Output& to, const Input& from, int batch, int head, Place at) {
    Fragment<float, P> x, finite;
    load(x, from.matrix_at({batch, head, at.row, at.col}));

    // What is not finite goes to the last part, which meets no part that is zero by chance.
    const auto is_finite = [&](Element e) { return fabsf(x[e]) < infinity; };
    for_each_element<P>([&](Element e) { finite[e] = is_finite(e) ? x[e] : 0; });
    auto parts = split<Config::parts>(finite);
    auto last = convert<float>(parts.back());
    for_each_element<P>([&](Element e) { last[e] = is_finite(e) ? last[e] : x[e]; });
    parts.back() = convert<bfloat16>(last);

    unroll<Config::parts>([&](int part) {
      store(to.matrix_at({part * from.size(0) + batch, head, at.row, at.col}), parts[part]);
    });
  }
};

}  // namespace vidrial::attention

// Writes new keys and values into a KV cache, with the rotary embedding of keys and queries.
#pragma once

#include <vidrial/core/copy.cuh>

namespace vidrial::kvcache {

// A block moves some heads of one token of q, k or v. All tensors are (batch or page, token, head,
// feature). With no table, a sequence's one page has its own number.
template <class Config>
struct Append {
  using T = typename Config::dtype;
  static constexpr int threads = 128, vector = Config::aligned ? 16 / sizeof(T) : 1;
  static constexpr bool starts_early = true;
  using P = RowMajorPartition<8, 128, 8, 16, 8>;
  using Pairs = RowMajorPartition<8, 64, 8, 16, 4>;  // one value for two neighbours of P
  using Input = Global<const T, 4, vector>;
  using Output = Global<T, 4, vector>;
  using Table = Global<const T, 2, vector>;  // (position, pair), or None
  using Source = GlobalView<const T, vector>;
  using Target = GlobalView<T, vector>;

  // Of one position, for every head. There may be no columns.
  struct Angles {
    Source cos, sin;
    bool interleaved;
  };

  static VIDRIAL_FN void run(Input q, Input k, Input v, Output rotated_q, Output k_cache,
                             Output v_cache, Table cos, Table sin, Integers<1> cached,
                             Integers<2> table, Global<int, 1> lengths, int capacity,
                             bool interleaved, bool queries_advance) {
    const int q_tiles = ceil_div(q.size(2), P::rows), k_tiles = ceil_div(k.size(2), P::rows);
    const auto [tile, token, batch] =
        unravel(blockIdx.x, q_tiles + 2 * k_tiles, max(q.size(1), k.size(1)));
    arch::wait_for_earlier_kernels();

    const int64_t stated = cached.at(0, batch);
    const bool fits = 0 <= stated && stated <= capacity - k.size(1);
    const int first = fits ? stated : 0;
    if (tile == 0 && token == 0 && threadIdx.x == 0) {
      lengths.row()[{0, batch}] = fits ? first + k.size(1) : capacity;
    }
    const auto angles = [&](int position) {
      const auto own = [&](const Table& all) {
        Source row = all.row(position);
        return row.rows = position < all.size(0) ? row.rows : 0, row;
      };
      return Angles{own(cos), own(sin), interleaved};
    };

    if (tile < q_tiles) {
      if (token >= q.size(1)) return;
      Source from = q.matrix(batch, token).from(tile * P::rows);
      if (!fits) from.rows = 0;
      return move(rotated_q.matrix(batch, token).from(tile * P::rows), from,
                  angles(first + queries_advance * token));
    }
    if (!fits || token >= k.size(1)) return;
    const auto [row, entry] = unravel(first + token, k_cache.size(1));
    const uint64_t page = table.at(batch, batch, entry);
    if (page >= k_cache.size(0)) return;
    const auto [group, of_values] = unravel(tile - q_tiles, k_tiles);
    const Target to = of_values ? v_cache.matrix(page, row) : k_cache.matrix(page, row);
    const Source from = of_values ? v.matrix(batch, token) : k.matrix(batch, token);
    move(to.from(group * P::rows), from.from(group * P::rows),
         of_values ? Angles{} : angles(first + token));
  }

 private:
  // What a view lacks is NaN: the queries of a sequence that overflows, or an angle past the table.
  template <class Partition>
  static VIDRIAL_FN Fragment<T, Partition> read(Source from, int col) {
    Fragment<T, Partition> x;
    load(x, from.from(0, col), T(not_a_number));
    return x;
  }

  static VIDRIAL_FN void turn(T& x, T& y, float cos, float sin) {
    const float first = float(x), second = float(y);
    x = T(first * cos - second * sin), y = T(first * sin + second * cos);
  }

  static VIDRIAL_FN void move(Target to, Source from, Angles angles) {
    const int pairs = angles.cos.cols;
    const auto up_to = [&](int end) {
      return Target{to.origin, to.rows, end, to.row_stride, to.col_stride};
    };
    for (int col = 0; angles.interleaved && col < 2 * pairs; col += P::cols) {
      auto x = read<P>(from, col);
      const auto cos = read<Pairs>(angles.cos, col / 2), sin = read<Pairs>(angles.sin, col / 2);
      for_each_element<Pairs>([&](Element e) {
        turn(x.values[2 * e.value], x.values[2 * e.value + 1], cos[e], sin[e]);
      });
      store(up_to(2 * pairs).from(0, col), x);
    }
    for (int col = 0; !angles.interleaved && col < pairs; col += P::cols) {
      auto x = read<P>(from, col), y = read<P>(from, pairs + col);
      const auto cos = read<P>(angles.cos, col), sin = read<P>(angles.sin, col);
      for_each_element<P>([&](Element e) { turn(x[e], y[e], cos[e], sin[e]); });
      store(up_to(pairs).from(0, col), x), store(up_to(2 * pairs).from(0, pairs + col), y);
    }
    for (int col = 2 * pairs; col < to.cols; col += P::cols) {
      store(to.from(0, col), read<P>(from, col));
    }
  }
};

}  // namespace vidrial::kvcache

// The tensor cores hide a token by a weight of 0, and 0 x NaN is NaN. So a NaN or an infinity
// spoils rows of other documents that share its tile. These kernels follow the intra-chunk ones,
// and compute each row that is not finite again, a token at a time, from its own document alone.
// Where all is finite, they read a word or two for each row.
#pragma once

#include <vidrial/retention/warp_row.cuh>
#include <vidrial/retention/weights.cuh>

namespace vidrial::retention {

inline constexpr int repair_threads = 256, rows_a_thread = 4;

// Each thread asks spoiled(batch, head, row) of some rows. Its warp calls repair with each that is.
template <class Spoiled, class Repair>
VIDRIAL_FN void for_each_spoiled_row(int heads, int length, Spoiled&& spoiled, Repair&& repair) {
  constexpr int block_rows = repair_threads * rows_a_thread;
  const auto [block, head, batch] = unravel(blockIdx.x, ceil_div(length, block_rows), heads);
  const int first = block * block_rows + warp_index() * warp_threads;
  uint32_t own = 0;
  unroll<rows_a_thread>([&](int i) {
    const int row = first + i * repair_threads + lane_index();
    own |= uint32_t(spoiled(batch, head, min(row, length - 1)) && row < length) << i;
  });
#pragma unroll 1
  for (int i = 0; i < rows_a_thread; ++i) {
    for (uint32_t lanes = lanes_where(own >> i & 1); lanes; lanes &= lanes - 1) {
      repair(batch, head, first + i * repair_threads + __ffs(lanes) - 1);
    }
  }
}

// The tokens of the other side that one row pairs with in the intra-chunk part, up to a closed
// gate.
struct Window {
  Range tokens;
  bool open;  // no gate is closed, so that the row has an inter-chunk part too

  VIDRIAL_FN Window(GlobalView<const float, 1> log_g, float unit, const Side& side, int row) {
    const int chunk = side.chunk_of(row);
    tokens = side.keys ? Range{row, side.queries(chunk).end} : Range{side.boundary(chunk), row + 1};
    open = true;
    // A key's own gate hides only the keys before it.
    for (int first = side.keys; open && first < tokens.size(); first += warp_threads) {
      const int distance = first + lane_index(), step = side.keys ? 1 : -1;
      const uint32_t closed = lanes_where(distance < tokens.size() &&
                                          is_closed(log_g[{0, row + step * distance}], unit));
      if (!closed) continue;
      (side.keys ? tokens.end : tokens.begin) = row + step * (first + __ffs(closed) - 1);
      open = false;
    }
  }
};

// The forward marks a row by a shift of NaN.
template <class Config>
struct RepairForward {
  using T = typename Config::dtype;
  using Heads = WarpRow<Config::head_size>;
  using Values = WarpRow<Config::value_size>;
  static constexpr int threads = repair_threads, degree = Config::degree;

  static VIDRIAL_FN void run(Global<const T, 4> q, Global<const T, 4> k, Global<const T, 4> v,
                             Global<const bfloat16, 4> numerators,
                             Global<const float, 3> denominators, Global<const float, 4> centers,
                             Global<T, 4> out, Global<bfloat16, 4> remainders,
                             Global<float, 3> shifts, Global<const float, 3> log_g, float unit,
                             Gates gates, Side side) {
    const auto spoiled = [&](int batch, int head, int row) {
      return isnan(shifts.row(batch, head)[{0, row}]);
    };
    for_each_spoiled_row(q.size(1), side.length, spoiled, [&](int batch, int head, int row) {
      constexpr float least = cuda::std::numeric_limits<float>::min();
      const int key_head = head / (q.size(1) / k.size(1)), inter_row = row - side.span().begin;
      const Window window(log_g.row(batch, key_head), unit, side, row);
      Values sums;
      float total = 0, largest = RunningScale::least;
      const auto add = [&](float root, const Values& value) {
        const float next = fmaxf(largest, fabsf(root));
        const float ratio = power<degree>(largest / next), weight = power<degree>(root / next);
        sums.scale(ratio), sums.add(value, weight);
        total = total * ratio + weight, largest = next;
      };

      if (window.open && inter_row >= 0) {
        const float weight = denominators.row(batch, head)[{0, inter_row}];
        if (!(weight < least)) {
          auto mean = Values::of(centers.matrix(batch, key_head), side.chunk_of(row));
          mean.add(Values::of(numerators.matrix(batch, head), inter_row), 1 / weight);
          add(sqrtf(weight), mean);
        }
      }
      const auto query = Heads::of(q.matrix(batch, head), row);
      const double own_sum = gates.before(batch, key_head, row + 1);
#pragma unroll 1
      for (int key = row; key >= window.tokens.begin && !isnan(total); --key) {
        const float decay = fast_exp2(own_sum - gates.before(batch, key_head, key + 1));
        add(query.dot(Heads::of(k.matrix(batch, key_head), key)) * decay,
            Values::of(v.matrix(batch, key_head), key));
      }

      const bool none = total < least;
      for (float& x : sums.values) x = none ? 0 : x / total;
      sums.store(out.matrix(batch, head), row);
      for (float& x : sums.values) x -= float(T(x));
      if (remainders) sums.store(remainders.matrix(batch, head), row);
      const float root = log2f(largest) + log2f(total) / degree;
      const float shift = none ? -infinity : gates.within.row(batch, key_head)[{0, row}] - root;
      if (lane_index() == 0) shifts.row(batch, head)[{0, row}] = shift;
    });
  }
};

// Whatever spoils a row of the backward spoils one of its flows too.
template <class Config>
struct RepairBackward {
  using T = typename Config::dtype;
  using Heads = WarpRow<Config::head_size>;
  using Values = WarpRow<Config::value_size>;
  static constexpr int threads = repair_threads, degree = Config::degree;
  static constexpr bool keys = Config::keys;

  static VIDRIAL_FN void run(Global<const T, 4> q, Global<const T, 4> k, Global<const T, 4> v,
                             Global<const T, 4> d_out, Global<const float, 4> statistics,
                             Global<const bfloat16, 4> inter_heads,
                             Global<const bfloat16, 4> inter_values, Global<float, 3> inter_flows,
                             Global<T, 4> d_heads, Global<T, 4> d_values, Global<float, 3> flows,
                             Global<const float, 3> log_g, float unit, Gates gates, Side side) {
    const int group = q.size(1) / k.size(1);
    const Range span = side.span();
    const auto has_inter = [&](int row) { return span.begin <= row && row < span.end; };
    const auto spoiled = [&](int batch, int head, int row) {
      const float inter = has_inter(row) ? inter_flows.row(batch, head)[{0, row - span.begin}] : 0;
      return !isfinite(flows.row(batch, head)[{0, row}] + inter);
    };
    for_each_spoiled_row(flows.size(1), side.length, spoiled, [&](int batch, int own, int row) {
      const int key_head = keys ? own : own / group, inter_row = row - span.begin;
      const Window window(log_g.row(batch, key_head), unit, side, row);
      Heads heads;
      Values values;
      if (has_inter(row) && window.open) {
        heads = Heads::of(inter_heads.matrix(batch, own), inter_row);
        if constexpr (keys) values = Values::of(inter_values.matrix(batch, own), inter_row);
      } else if (has_inter(row) && lane_index() == 0) {
        inter_flows.row(batch, own)[{0, inter_row}] = 0;
      }

      float flow = 0;
      const Range members = keys ? Range{own * group, own * group + group} : Range{own, own + 1};
      for (int head = members.begin; head < members.end; ++head) {
        const auto planes = statistics.matrix(batch, head);
        // Loss scaling overflows as a matter of course, so look for that before the slow loop.
        if (keys && !all_finite(planes.from(deltas), window.tokens)) flow = not_a_number;
#pragma unroll 1
        for (int other = window.tokens.begin; other < window.tokens.end && isfinite(flow);
             ++other) {
          const int i = keys ? other : row, j = keys ? row : other;
          const auto query = Heads::of(q.matrix(batch, head), i);
          const auto key = Heads::of(k.matrix(batch, key_head), j);
          const auto gradient = Values::of(d_out.matrix(batch, head), i);
          const float d_weight = gradient.dot(Values::of(v.matrix(batch, key_head), j));
          const double offset =
              gates.base(batch, key_head, i) - gates.before(batch, key_head, j + 1);
          const float decay = fast_exp2(planes[{shifts, i}] + offset);
          const float root = query.dot(key) * decay, lower = power<degree - 1>(root);
          const float slope = lower * (d_weight - planes[{deltas, i}]);
          flow += slope * root;
          heads.add(keys ? query : key, degree * slope * decay);
          if constexpr (keys) values.add(gradient, lower * root);
        }
      }
      // The loop may have stopped early.
      if (!isfinite(flow)) heads.scale(not_a_number), values.scale(not_a_number);
      heads.store(d_heads.matrix(batch, own), row);
      if constexpr (keys) values.store(d_values.matrix(batch, own), row);
      if (lane_index() == 0) flows.row(batch, own)[{0, row}] = flow;
    });
  }

 private:
  static VIDRIAL_FN bool all_finite(GlobalView<const float, 1> row, Range cols) {
    bool finite = true;
    for (int col = cols.begin + lane_index(); col < cols.end; col += warp_threads) {
      finite &= isfinite(row[{0, col}]);
    }
    return !any_lane(!finite);
  }
};

}  // namespace vidrial::retention

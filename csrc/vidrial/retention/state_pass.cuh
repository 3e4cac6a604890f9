// A few tokens against a user's state, all in float32.
#pragma once

#include <vidrial/arch/streaming.cuh>
#include <vidrial/retention/features.cuh>

namespace vidrial::retention {

// One pass over a state, a slab of rows at a time. Queries read it as it was, and Keys are added.
// A thread moves Width neighbours at once, and each of those keeps to one column.
template <class Config, int Queries, int Keys, int Width = 1>
struct StatePass {
  static constexpr int size = Config::head_size, columns = Config::value_size + 1;
  static constexpr int rows = pairs_below(size), vectors = Queries + Keys;
  static constexpr int lines = Width * 512 / Config::value_size, depth = 16 / Width;
  static constexpr int slab = lines * depth, workers = lines * columns / Width;
  static constexpr int threads = round_up(workers, warp_threads);

  struct Shared {
    alignas(16) float features[vectors][lines][depth];
    float values[Keys + !Keys][columns];
    typename Config::dtype tokens[vectors][size];
    alignas(16) float sums[Queries + !Queries][threads * Width];
  };

  Shared& shared;

  // The queries come first. Rows past the view's edge are zero.
  template <class View>
  VIDRIAL_FN void load_tokens(View from, int first, int count) {
#pragma unroll 1
    for (int i = threadIdx.x; i < count * size; i += threads) {
      const Place p{i / size, i % size};
      shared.tokens[first + p.row][p.col] =
          from.contains(p) ? from[p] : typename Config::dtype(0.f);
    }
  }

  // Each key's (v, 1), times decay_of(key).
  template <class View, class F>
  VIDRIAL_FN void load_values(View v, F&& decay_of) {
#pragma unroll 1
    for (int i = threadIdx.x; i < Keys * columns; i += threads) {
      const auto [column, key] = unravel(i, columns);
      const float value = v.contains({key, column}) ? float(v[{key, column}]) : 1;
      shared.values[key][column] = key < v.rows ? value * decay_of(key) : 0;
    }
  }

  // The state must be contiguous, for run-time strides would triple the instructions. At a
  // decay of 0 it counts as zeros, whatever it holds.
  template <class Cell>
  VIDRIAL_FN void walk(GlobalView<Cell, 1> state, float decay, int part, int parts) {
    using Own = float[Width];
    const auto sums_of = [&](int query) -> Own& {
      return reinterpret_cast<Own*>(shared.sums[query])[threadIdx.x];
    };
    for (int query = 0; query < Queries; ++query)
      for (float& sum : sums_of(query)) sum = 0;

    constexpr int step = lines * columns;
    Cell* own = state.origin + part * slab * columns + cell(0);
#pragma unroll 1
    for (int first = part * slab; first < rows;
         first += parts * slab, own += parts * slab * columns) {
      const int live = threadIdx.x < workers ? (rows - first) * columns - cell(0) : 0;
      float cells[depth][Width] = {};
      unroll<depth>([&](int i) {
        if (i * step < live) arch::load_streaming(cells[i], own + i * step);
      });
      make_features(first);
      unroll<depth * Width>([&](int i) {
        if (decay == 0) cells[i / Width][i % Width] = 0;
      });
      const auto for_each_cell = [&](int vector, auto&& f) {
        unroll<Width>([&](int w) {
          const float* features = shared.features[vector][min(cell(w) / columns, lines - 1u)];
          unroll<depth>([&](int i) { f(w, features[i], cells[i][w]); });
          if (Width > 1) __syncwarp();  // or all the features are loaded first, and spill
        });
      };

#pragma unroll 1
      for (int query = 0; query < Queries; ++query) {
        Own sums;
        detail::read_vector<Width>(sums, sums_of(query));
        for_each_cell(query, [&](int w, float feature, float x) { sums[w] += feature * x; });
        detail::write_vector<Width>(sums_of(query), sums);
      }
      if constexpr (Keys > 0) {
#pragma unroll 1
        for (int key = 0; key < Keys; ++key) {
          for_each_cell(Queries + key, [&](int w, float feature, float& x) {
            x = x * (key == 0 ? decay : 1) + feature * shared.values[key][cell(w) % columns];
          });
        }
        unroll<depth>([&](int i) {
          if (i * step < live) arch::store_streaming(own + i * step, cells[i]);
        });
      }
    }
  }

  // Calls f(query, column, sum), each in one thread.
  template <class F>
  VIDRIAL_FN void for_each_sum(F&& f) {
    __syncthreads();
#pragma unroll 1
    for (int i = threadIdx.x; i < Queries * columns; i += threads) {
      const auto [column, query] = unravel(i, columns);
      f(query, column, sum_of(query, column));
    }
    __syncthreads();
  }

  // For use inside for_each_sum.
  VIDRIAL_FN float sum_of(int query, int column) const {
    float sum = 0;
    unroll<lines>([&](int line) { sum += shared.sums[query][line * columns + column]; });
    return sum;
  }

 private:
  static VIDRIAL_FN unsigned cell(int w) { return threadIdx.x * Width + w; }

  VIDRIAL_FN void make_features(int first) {
    __syncthreads();
    const int row = threadIdx.x % slab;
    const Pair at = pair_at(min(first + row, rows - 1));
    constexpr int together = threads / slab;
#pragma unroll 1
    for (int i = threadIdx.x / slab; i < vectors && threadIdx.x < together * slab; i += together) {
      shared.features[i][row % lines][row / lines] = float(shared.tokens[i][at.high]) *
                                                     float(shared.tokens[i][at.low]) *
                                                     (i < Queries ? copies_of(at) : 1);
    }
    __syncthreads();
  }
};

}  // namespace vidrial::retention

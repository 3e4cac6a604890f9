// What becomes of a warpgroup's sums. Each epilogue gets the Task cut down to the warpgroup's rows.
#pragma once

#include <vidrial/matmul/tile_scheduler.cuh>

namespace vidrial::matmul {

// Group number `index` of Count columns. An accumulator's values run from left to right.
template <int Count, class P>
VIDRIAL_FN auto col_group(const Fragment<float, P>& sums, int index) {
  Fragment<float, MmaPartition<P::rows, Count>> some;
  memcpy(some.values, sums.values + index * Count / 2, sizeof(some.values));
  return some;
}

// Into a row-major output. If products are Stacked in it, a tile stops at its last live row.
template <class Config, bool Stacked = false>
struct ByRows {
  using T = typename Config::dtype;
  // A staged output leaves a few columns at a time, which saves shared memory for the stages.
  static constexpr int group_cols = Config::staged_cols ? Config::staged_cols : 32;
  using Writer = conditional_t<Config::staged_cols != 0,
                               StagedOutput<T, 3, group_cols, Config::warpgroups, Stacked>,
                               DirectOutput<T, 3, group_cols, Config::aligned_output>>;
  using Shared = typename Writer::Shared;
  const typename Writer::Tensor& out;

  static VIDRIAL_FN ByRows assemble(const typename Writer::Tensor& out) { return {out}; }
  VIDRIAL_FN auto global() const { return Writer::global(out); }
  VIDRIAL_FN void start() {}
  static VIDRIAL_FN void finish() { Writer::wait(); }

  // Writes group(0), group(1), ..., each an accumulator of group_cols.
  template <int Groups, class F>
  VIDRIAL_FN void write_groups(const Task& task, Shared& shared, int warpgroup, F&& group) const {
    unroll<Groups>([&](int index) {
      const int corner[] = {task.batch, task.corner.row, task.corner.col + index * group_cols};
      const auto some = group(index);
      Writer::wait();
      if constexpr (Stacked) {
        Writer::write(rows_of(out, Range{0, task.live_end.row}), corner, some, shared, warpgroup);
      } else {
        Writer::write(out, corner, some, shared, warpgroup);
      }
    });
  }

  template <class P>
  VIDRIAL_FN void write(const Task& task, const Fragment<float, P>& sums, Shared& shared,
                        int warpgroup) const {
    if constexpr (P::cols < group_cols) {  // of a split tile, and too few to stage
      store(global().matrix_at({task.batch, task.corner.row, task.corner.col}),
            widen(convert<T>(sums)));
    } else {
      write_groups<P::cols / group_cols>(task, shared, warpgroup,
                                         [&](int i) { return col_group<group_cols>(sums, i); });
    }
  }
};

// As ByRows, with no rounding. Four lanes hold 32 bytes of a row, so nothing is staged.
template <class Config, bool Stacked>
struct FloatRows {
  using T = float;
  using Tensor = Global<float, 3, Config::aligned_output ? 4 : 1>;
  using Shared = Absent;
  const Tensor& out;

  static VIDRIAL_FN FloatRows assemble(const Tensor& out) { return {out}; }
  VIDRIAL_FN auto global() const { return out; }
  VIDRIAL_FN void start() {}
  static VIDRIAL_FN void finish() {}

  template <class Sums>
  VIDRIAL_FN void write(const Task& task, const Sums& sums, Shared&, int) const {
    const auto own = Stacked ? rows_of(out, Range{0, task.live_end.row}) : out;
    store(own.matrix_at({task.batch, task.corner.row, task.corner.col}), sums);
  }
};

// Adds a bias, which has the output's shape, to the sums before Plain writes them.
template <class Config, class Plain>
struct Biased : Plain {
  using B = conditional_t<Config::float_bias, float, typename Config::dtype>;
  using Bias = Global<const B, 3, Config::aligned_output ? 2 : 1>;
  const Bias& bias;

  static VIDRIAL_FN Biased assemble(Plain plain, const Bias& bias) { return {plain, bias}; }

  template <class P>
  VIDRIAL_FN void write(const Task& task, Fragment<float, P>& sums, auto& shared,
                        int warpgroup) const {
    using Some = decltype(col_group<32>(sums, 0));
    const auto own = bias.matrix_at({task.batch, task.corner.row, task.corner.col});
    unroll<P::cols / 32>([&](int index) {
      Fragment<B, typename Some::Partition> loaded;
      load(loaded, own.from(0, 32 * index));
      const Some some = convert<float>(loaded);
      constexpr int count = Some::Partition::values;
      unroll<count>([&](int i) { sums.values[index * count + i] += some.values[i]; });
    });
    Plain::write(task, sums, shared, warpgroup);
  }

  // In place of clear_the_rest, for products that fill their outputs unless they have no K.
  template <class Products>
  VIDRIAL_FN void write_empty_products(const Products& products, Worker worker) const {
    const auto count = [&](int batch) { return products[batch].k.size() ? 0 : products.rows; };
    for_each_round_robin(worker, products.count, count, [&](Job job) {
      const auto from = bias.matrix(job.problem).from(job.tile);
      const auto to = this->global().matrix(job.problem).from(job.tile);
#pragma unroll 1
      for (int col = lane_index(); col < products.cols; col += warp_threads) {
        to[{0, col}] = typename Plain::T(float(from[{0, col}]) + products.filler());
      }
    });
  }
};

// Into an output with any strides.
template <class Config>
struct ByElements {
  using T = typename Config::dtype;
  using Tensor = Global<T, 3>;
  using Shared = Absent;
  static constexpr int group_cols = 32;
  const Tensor& out;

  static VIDRIAL_FN ByElements assemble(const Tensor& out) { return {out}; }
  VIDRIAL_FN auto global() const { return out; }
  VIDRIAL_FN void start() {}
  static VIDRIAL_FN void finish() {}

  template <class P>
  VIDRIAL_FN void write(const Task& task, const Fragment<float, P>& sums, Shared&, int) const {
    store(out.matrix_at({task.batch, task.corner.row, task.corner.col}), convert<T>(sums));
  }
};

template <class P>
VIDRIAL_FN void zero_past_live(const Task& task, Fragment<float, P>& x) {
  const Place live = task.live();
  fill_from_column(x, 0.f, [&](int row) { return row < live.row ? live.col : 0; });
}

// Writes the sums, with zeros in place of those past a live size.
template <class Products, class P>
VIDRIAL_FN void write_live(const auto& epilogue, const Task& task, Fragment<float, P>& sums,
                           auto& shared, int warpgroup) {
  const Place live = task.live();
  if (Products::pads && (live.row < P::rows || live.col < P::cols)) zero_past_live(task, sums);
  epilogue.write(task, sums, shared, warpgroup);
  __syncwarp();
}

// What no task writes.
template <class Config, class Products>
VIDRIAL_FN void write_the_rest(const auto& epilogue, const Products& products, Worker worker) {
  constexpr bool biased = requires { epilogue.bias; };
  if constexpr (biased && !Products::stacked) epilogue.write_empty_products(products, worker);
  else clear_the_rest<Config>(products, epilogue.global(), worker);
  if constexpr (requires { requires Config::keeps_sums; })
    clear_the_rest<Config>(products, epilogue.kept.global(), worker);
}

}  // namespace vidrial::matmul

// From the live sizes to each block's tasks. Only tiles with something live in them are dealt out,
// so a smaller product still fills the GPU.
#pragma once

#include <vidrial/matmul/layouts.cuh>

namespace vidrial::matmul {

// One tile of the output, or one of its `parts` along K. The parts lie in consecutive blocks.
struct Task {
  int batch;
  Place corner, live_end;
  Range k;
  int part, parts;
};

template <class Config>
class Tasks {
  using L = Layouts<Config>;
  // The tiles that run together then make a square, more or less, and so read the least.
  static constexpr int band = 2048 / L::rows;
  static constexpr int least_steps_to_split = 512 / L::depth;

 public:
  static VIDRIAL_FN Tasks assemble(const Integers<1>& m, const Integers<1>& n, const Integers<1>& k,
                                   int batches, int rows, int cols, int depth) {
    return {m, n, k, batches, rows, cols, depth};
  }

  template <class F>
  VIDRIAL_FN void for_each(F&& f) const {
    Described products([&](int batch) { return product(batch); });
    const auto tiles = [&](int batch) { return products.own(batch).tiles(); };
    const unsigned most_parts =
        Config::split ? gridDim.x / max(census(batches, tiles).total, 1u) : 1;
    const auto count = [&](int batch) {
      return tiles(batch) * products.own(batch).parts(most_parts);
    };
    for_each_dealt(Worker::in_grid(0, 1), batches, count, [&](Job job) {
      const Product live = products.found(job.problem);
      const unsigned parts = live.parts(most_parts);
      const auto [part, index] = unravel(job.tile, parts);
      const Place tile = in_bands(index, band, live.row_tiles(), live.col_tiles());
      const int begin = live.steps() * part / parts, end = live.steps() * (part + 1) / parts;
      f(Task{job.problem,
             {tile.row * L::rows, tile.col * L::cols},
             live.end,
             {begin * L::depth, min(end * L::depth, live.k)},
             part,
             int(parts)});
    });
  }

  // Zeros for what no task writes: under each product's tiles, and to their right.
  template <class Output>
  VIDRIAL_FN void clear_the_rest(const Output& out, Worker worker) const {
    constexpr int patch_rows = 16, patch_cols = 256;
    const auto region = [&](int number) {
      const Product live = product(number / 2);
      const int rows_done = min(live.row_tiles() * L::rows, rows);
      const int cols_done = min(live.col_tiles() * L::cols, cols);
      const auto all = out.matrix(number / 2);
      return number % 2 ? rows_of(all, Range{0, rows_done}).from(0, cols_done)
                        : all.from(rows_done);
    };
    const auto count = [&](int number) {
      return ceil_div(region(number).rows, patch_rows) * ceil_div(region(number).cols, patch_cols);
    };
    for_each_dealt(worker, 2 * batches, count, [&](Job job) {
      const auto [col, row] = unravel(job.tile, ceil_div(region(job.problem).cols, patch_cols));
      auto patch = region(job.problem).from(row * patch_rows, col * patch_cols);
      patch.rows = min(patch.rows, patch_rows), patch.cols = min(patch.cols, patch_cols);
      fill(patch, 0.f);
    });
  }

  const Integers<1>& m;
  const Integers<1>& n;
  const Integers<1>& k;
  int batches, rows, cols, depth;  // the capacities

 private:
  struct Product {
    Place end;
    int k;

    VIDRIAL_FN int row_tiles() const { return k ? ceil_div(end.row, L::rows) : 0; }
    VIDRIAL_FN int col_tiles() const { return ceil_div(end.col, L::cols); }
    VIDRIAL_FN unsigned tiles() const { return row_tiles() * col_tiles(); }
    VIDRIAL_FN unsigned steps() const { return ceil_div(k, L::depth); }

    // With the square root, adding up the parts takes about as long as computing one.
    VIDRIAL_FN unsigned parts(unsigned most) const {
      if (most <= 1 || steps() < least_steps_to_split) return 1;
      const unsigned root = arch::approximate_sqrt(steps() * L::parts_together);
      return min(min(most, steps()),
                 root > L::parts_together ? root - root % L::parts_together : root);
    }
  };

  VIDRIAL_FN Product product(int batch) const {
    return {{m.live_size(batch, rows), n.live_size(batch, cols)}, k.live_size(batch, depth)};
  }
};

}  // namespace vidrial::matmul

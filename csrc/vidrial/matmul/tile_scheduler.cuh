// From the products to each block's tasks. Only tiles with something live in them are scheduled,
// so a smaller product still fills the GPU.
#pragma once

#include <vidrial/matmul/products.cuh>

namespace vidrial::matmul {

// One tile of the output, or one of its `parts` along K. The parts lie in consecutive blocks.
struct Task {
  int batch;
  Place corner, live_end;
  Range k;
  int part, parts;
  Reuse of_a, of_b;  // `never` if no other tile reads the same

  VIDRIAL_FN Place live() const { return {live_end.row - corner.row, live_end.col - corner.col}; }
};

template <class Config>
struct Tiles {
  static constexpr int rows = Config::warpgroups * mma_rows, cols = Config::cols;
  Product live;

  VIDRIAL_FN int down() const { return live.k.size() ? ceil_div(live.rows.size(), rows) : 0; }
  VIDRIAL_FN int across() const { return ceil_div(live.cols, cols); }
  VIDRIAL_FN unsigned count() const { return down() * across(); }
  VIDRIAL_FN unsigned steps() const { return ceil_div(live.k.size(), Config::depth); }

  VIDRIAL_FN Task task(int batch, int index, Range steps, int part, int parts) const {
    // The tiles that run together then make a square, more or less, and so read the least.
    const Place tile = rasterize(index, 2048 / rows, down(), across());
    const auto k_at = [&](int step) { return live.k.begin + step * Config::depth; };
    return {batch,
            {live.rows.begin + tile.row * rows, tile.col * cols},
            {live.rows.end, live.cols},
            {k_at(steps.begin), min(k_at(steps.end), live.k.end)},
            part,
            parts,
            across() > 1 ? Reuse::likely : Reuse::never,
            down() > 1 ? Reuse::likely : Reuse::never};
  }
};

// Blocks take tiles round-robin. If they may Split, and outnumber the tiles, they take equal parts.
template <class Config, bool Split>
struct SplitKScheduler {
  static constexpr int splits_a_block = Split;  // the most tasks with several parts
  // How many parts fit a thread's registers at once.
  static constexpr int parts_together = ceil_div(Arch::has_setmaxnreg ? 256 : 128, Config::cols);

  template <class Products, class F>
  static VIDRIAL_FN void for_each(const Products& products, F&& f) {
    ProblemCache problem_cache([&](int batch) { return Tiles<Config>{products[batch]}; });
    const auto whole = [&](int batch) { return problem_cache.own(batch).count(); };
    const unsigned most = Split ? gridDim.x / max(count_tiles(products.count, whole).total, 1u) : 1;
    const auto count = [&](int batch) {
      return whole(batch) * parts_of(problem_cache.own(batch).steps(), most);
    };
    for_each_round_robin(Worker::in_grid(0, 1), products.count, count, [&](Job job) {
      const auto tiles = problem_cache.found(job.problem);
      const unsigned steps = tiles.steps(), parts = parts_of(steps, most);
      const auto [part, index] = unravel(job.tile, parts);
      const Range own{int(steps * part / parts), int(steps * (part + 1) / parts)};
      f(tiles.task(job.problem, index, own, part, parts));
    });
  }

 private:
  // With the square root, adding up the parts takes about as long as computing one.
  static VIDRIAL_FN unsigned parts_of(unsigned steps, unsigned most) {
    if (most <= 1 || steps < 512 / Config::depth) return 1;
    const unsigned root = arch::approximate_sqrt(steps * parts_together);
    return min(min(most, steps), root > parts_together ? root - root % parts_together : root);
  }
};

// The steps of all tiles lie end to end, and each block takes an equal stretch. That suits narrow
// tiles, which share no loads and have few sums to merge.
template <class Config>
struct StreamKScheduler {
  static constexpr int splits_a_block = 2, parts_together = Config::cols > 32 ? 1 : 4;

  template <class Products, class F>
  static VIDRIAL_FN void for_each(const Products& products, F&& f) {
    const auto describe = [&](int batch) { return Tiles<Config>{products[batch]}; };
    const unsigned most =
        count_tiles(products.count, [&](int i) { return describe(i).count(); }).largest;
    constexpr MergeCost cost{1024 / Config::depth, 128.f / Config::depth};
    stream_k(products.count, most, describe, cost, [&](Piece piece, Tiles<Config> tiles) {
      if (piece.reduction >= tiles.count()) return;
      f(tiles.task(piece.problem, piece.reduction, piece.steps, piece.part(), piece.parts));
    });
  }
};

// Fills what no task writes: under each output's tiles, and to their right.
template <class Config, class Products, class Output>
VIDRIAL_FN void clear_the_rest(const Products& products, const Output& out, Worker worker) {
  constexpr int patch_rows = 16, patch_cols = 256;
  const auto region = [&](int number) {
    const Tiles<Config> tiles{products[Products::stacked ? products.count - 1 : number / 2]};
    const int rows_done =
        Products::stacked ? tiles.live.rows.end : min(tiles.down() * tiles.rows, products.rows);
    const int cols_done = min(tiles.across() * tiles.cols, products.cols);
    const auto all = out.matrix(number / 2);
    return number % 2 ? rows_of(all, Range{0, rows_done}).from(0, cols_done) : all.from(rows_done);
  };
  const auto count = [&](int number) {
    return ceil_div(region(number).rows, patch_rows) * ceil_div(region(number).cols, patch_cols);
  };
  for_each_round_robin(worker, Products::stacked ? 1 : 2 * products.count, count, [&](Job job) {
    const auto [col, row] = unravel(job.tile, ceil_div(region(job.problem).cols, patch_cols));
    auto patch = region(job.problem).from(row * patch_rows, col * patch_cols);
    patch.rows = min(patch.rows, patch_rows), patch.cols = min(patch.cols, patch_cols);
    fill(patch, products.filler());
  });
}

}  // namespace vidrial::matmul

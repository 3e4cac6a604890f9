// From the products to each block's tasks. Only tiles with something live in them are scheduled,
// so a smaller product still fills the GPU.
#pragma once

#include <vidrial/matmul/products.cuh>

namespace vidrial::matmul {

// One tile of the output, or one of its `parts` along K. Each part's block is
// `part_stride` after the one before.
struct Task {
  int batch;
  Place corner, live_end;
  Range k;
  int part, parts, part_stride;
  Reuse of_a, of_b;  // `never` if no other tile reads the same

  VIDRIAL_FN Place live() const { return {live_end.row - corner.row, live_end.col - corner.col}; }

  // What lies below and to the right of a place in the tile.
  VIDRIAL_FN Task from(Place inset) const {
    Task rest = *this;
    return rest.corner = {corner.row + inset.row, corner.col + inset.col}, rest;
  }
};

// So many blocks of a cluster lie one below the other, and share their loads of b.
template <class Config>
inline constexpr int multicast_blocks = [] {
  if constexpr (requires { requires !Config::split_by_cluster; }) return Config::blocks_per_cluster;
  else return 1;
}();

// Each of the multicast_blocks has `block_rows` of one.
template <class Config>
struct Tiles {
  static constexpr int block_rows = Config::warpgroups * mma_rows;
  static constexpr int rows = multicast_blocks<Config> * block_rows, cols = Config::cols;
  Product live;

  VIDRIAL_FN int down() const { return live.k.size() ? ceil_div(live.rows.size(), rows) : 0; }
  VIDRIAL_FN int across() const { return ceil_div(live.cols, cols); }
  VIDRIAL_FN unsigned count() const { return down() * across(); }
  VIDRIAL_FN unsigned steps() const { return ceil_div(live.k.size(), Config::depth); }

  VIDRIAL_FN Task task(int batch, int index, Range steps, int part, int parts,
                       int part_stride) const {
    // The tiles that run together then make a square, more or less, and so read the least.
    const Place tile = rasterize(index, 2048 / rows, down(), across());
    const int rank = Cluster<multicast_blocks<Config>>::rank();
    const auto k_at = [&](int step) { return live.k.begin + step * Config::depth; };
    return {batch,
            {live.rows.begin + tile.row * rows + rank * block_rows, tile.col * cols},
            {live.rows.end, live.cols},
            {k_at(steps.begin), min(k_at(steps.end), live.k.end)},
            part,
            parts,
            part_stride,
            across() > 1 ? Reuse::likely : Reuse::never,
            down() > 1 ? Reuse::likely : Reuse::never};
  }
};

// Clusters take tiles round-robin. If they may Split, and outnumber the tiles, they take equal
// parts. Neighbours then have the same part, and so still read some of the same memory.
template <class Config, bool Split>
struct SplitKScheduler {
  static constexpr int splits_a_block = Split;  // the most tasks with several parts
  static constexpr bool narrow = false;
  // How many parts of a group fit a thread's registers at once.
  static constexpr int parts_together = Arch::has_setmaxnreg ? 8 : 4;

  template <class Products, class F>
  static VIDRIAL_FN void for_each(const Products& products, F&& f) {
    constexpr int blocks = multicast_blocks<Config>;
    const Worker worker{Cluster<blocks>::index(), Cluster<blocks>::count()};
    ProblemCache problem_cache([&](int batch) { return Tiles<Config>{products[batch]}; });
    const auto whole = [&](int batch) { return problem_cache.own(batch).count(); };
    const unsigned most =
        Split ? worker.count / max(count_tiles(products.count, whole).total, 1u) : 1;
    const auto count = [&](int batch) {
      return whole(batch) * parts_of(problem_cache.own(batch).steps(), most);
    };
    for_each_round_robin(worker, products.count, count, [&](Job job) {
      const auto tiles = problem_cache.found(job.problem);
      const unsigned steps = tiles.steps(), parts = parts_of(steps, most);
      const int part = Split ? job.tile / tiles.count() : 0;
      const int index = job.tile - part * tiles.count();
      const Range own{int(steps * part / parts), int(steps * (part + 1) / parts)};
      f(tiles.task(job.problem, index, own, part, parts, blocks * tiles.count()));
    });
  }

 private:
  // With the square root, adding up the parts takes about as long as computing one. However few
  // they are, that takes as long as `least_saved` steps.
  static VIDRIAL_FN unsigned parts_of(unsigned steps, unsigned most) {
    constexpr bool fast_steps = Arch::has_wgmma && is_half<typename Config::dtype>;
    constexpr unsigned least_saved = (fast_steps ? 1536 : 384) / Config::depth;
    if (most <= 1 || steps <= least_saved) return 1;
    const unsigned root = arch::approximate_sqrt(steps * parts_together);
    const unsigned parts = min(most, root - root % parts_together);
    return steps * (parts - 1) >= least_saved * parts ? parts : 1;
  }
};

// Each cluster has one tile, and each of its blocks a part of K. If there are more blocks than
// steps, the last ones have none.
template <class Config>
struct ClusterScheduler : SplitKScheduler<Config, false> {
  static constexpr bool splits_in_cluster = true;

  template <class Products, class F>
  static VIDRIAL_FN void for_each(const Products& products, F&& f) {
    constexpr unsigned blocks = Config::blocks_per_cluster;
    ProblemCache problem_cache([&](int batch) { return Tiles<Config>{products[batch]}; });
    const auto count = [&](int batch) { return problem_cache.own(batch).count(); };
    const Job job = TileLocator().find(Cluster<blocks>::index(), products.count, count);
    if (!job) return;
    const auto tiles = problem_cache.found(job.problem);
    const unsigned steps = tiles.steps(), part = Cluster<blocks>::rank();
    const auto start = [&](unsigned i) { return int(steps / blocks * i + min(i, steps % blocks)); };
    const Range own{start(part), start(part + 1)};
    Task task = tiles.task(job.problem, job.tile, own, part, min(blocks, steps), 1);
    task.k.begin = min(task.k.begin, task.k.end);
    f(task);
  }
};

// The steps of all tiles lie end to end, and each block takes an equal stretch. That suits narrow
// tiles, which share no loads and have few sums to merge.
template <class Config>
struct StreamKScheduler {
  static constexpr bool narrow = true;
  static constexpr int splits_a_block = 2, parts_together = Config::cols > 32 ? 1 : 4;

  template <class Products, class F>
  static VIDRIAL_FN void for_each(const Products& products, F&& f) {
    const auto describe = [&](int batch) { return Tiles<Config>{products[batch]}; };
    const unsigned most =
        count_tiles(products.count, [&](int i) { return describe(i).count(); }).largest;
    constexpr MergeCost cost{1024 / Config::depth, 128.f / Config::depth};
    stream_k(products.count, most, describe, cost, [&](Piece piece, Tiles<Config> tiles) {
      if (piece.reduction >= tiles.count()) return;
      f(tiles.task(piece.problem, piece.reduction, piece.steps, piece.part(), piece.parts, 1));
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

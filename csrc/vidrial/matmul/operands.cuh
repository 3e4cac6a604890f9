// How a stage of operands is loaded, and multiplied where it lies.
#pragma once

#include <vidrial/matmul/tile_scheduler.cuh>

namespace vidrial::matmul {

// One of the Parts in which so many Threads copy a tile by cp.async. It has zeros from `k_end` on.
template <int Threads, int Parts>
struct CopyPart {
  int index, k_end;
  bool inside;  // whether the tile is known to have no edge
};

// A tile of Lines rows of a, or columns of b, by Depth. In memory K is its contiguous dimension,
// unless it is Transposed. So many Blocks load it together.
template <class T, int Lines, int Depth, bool Transposed = false, int Blocks = 1>
struct Operand {
  using Tensor =
      MulticastTma<const T, 3, Transposed ? Depth : Lines, Transposed ? Lines : Depth, Blocks>;
  using Tile = typename Tensor::Tile;

  static VIDRIAL_FN void load(const Tensor& from, typename Tile::View to, int batch, int line,
                              int k, arch::Barrier& done, Reuse reuse) {
    from.load(to, {batch, Transposed ? k : line, Transposed ? line : k}, done, reuse);
  }

  template <int Threads, int Parts>
  static VIDRIAL_FN void load(const Tensor& from, typename Tile::View to, int batch, int line,
                              int k, CopyPart<Threads, Parts> part, Reuse) {
    constexpr int piece = 16 / sizeof(T), lanes = decltype(to)::cols / piece;
    using P =
        RowMajorPartition<decltype(to)::rows, decltype(to)::cols, Threads / lanes, lanes, piece>;
    auto matrix = from.global().matrix(batch);
    (Transposed ? matrix.rows : matrix.cols) = part.k_end;
    const auto [row, col] = P::origin();
    const auto own = matrix.from(row + (Transposed ? k : line), col + (Transposed ? line : k));
    const int bytes = min(max(own.cols, 0), piece) * sizeof(T);
    const T* source = own.origin;
    unroll<P::slots>([&](int i) {
      const int down = P::offset(i * piece).row;
      const uint32_t at =
          to.address_from_eighth_line(row + down % 8, col) + to.bytes_to(down / 8 * 8, 0);
      if (i * Parts / P::slots == part.index) {
        if (part.inside) arch::copy_piece(at, source);
        else arch::copy_piece(at, source, down < own.rows ? bytes : 0);
      }
      source += Threads / lanes * own.row_stride;
    });
  }

  static VIDRIAL_FN void prefetch(const Tensor& from, int batch, int line, int k) {
    from.prefetch({batch, Transposed ? k : line, Transposed ? line : k});
  }

  // Lines x Depth, whichever way it lies.
  static VIDRIAL_FN auto view(const Tile& tile) {
    if constexpr (Transposed) return tile.view().transposed();
    else return tile.view();
  }
};

template <class Config>
struct PlainTiles {
  using T = typename Config::dtype;
  using A = Operand<T, Tiles<Config>::block_rows, Config::depth, Config::transposed_a>;
  using B = Operand<T, Config::cols, Config::depth, Config::transposed_b, multicast_blocks<Config>>;
  using Sums = Accumulator<Config::cols>;

  struct Stage {
    typename A::Tile a;
    typename B::Tile b;

    VIDRIAL_FN const Stage* view() const { return this; }
  };

  static constexpr int b_lines = Config::cols;
  static VIDRIAL_FN auto a_view(const Stage& stage) { return A::view(stage.a); }
  static VIDRIAL_FN auto b_view(const Stage& stage) { return B::view(stage.b); }

  // Each product starts before the one before it has finished.
  template <class Reader>
  static VIDRIAL_FN void multiply(Sums& sums, Reader& stages, int warpgroup, Range k) {
    const auto a = [&] { return a_view(*stages.tile()).template row_group<mma_rows>(warpgroup); };
    const auto b = [&] { return b_view(*stages.tile()); };
    const int length = uniform(k.size()), steps = length / Config::depth;
    if constexpr (is_same_v<T, float>) {  // whose products end at once
      Sums part = sums = {};
#pragma unroll 1
      for (int left = length; left > 0; left -= Config::depth) {
        stages.wait();
        multiply_start_of_tile(Config::tf32 ? sums : part, a(), b(), min(left, Config::depth),
                               true);
        stages.pop();
        if (!Config::tf32) add_compensated(sums, part);
      }
      return;
    }
    for (int step = 0; step < steps; ++step) {
      stages.wait();
      gemm_add(sums, a(), b(), step > 0);
      gemm_wait<1>(sums);
      if (step > 0) stages.release_previous();
      stages.advance();
    }
    if (const int rest = length % Config::depth) {
      stages.wait();
      multiply_start_of_tile(sums, a(), b(), rest, steps > 0);
      gemm_wait(sums);
      if (steps > 0) stages.release_previous();
      stages.advance();
    }
    gemm_wait(sums);
    stages.release_previous();
  }

  static constexpr void describe(Facts& facts) {
    facts.layout<typename A::Tile>("a");
    facts.layout<typename B::Tile>("b");
  }

 private:
  static constexpr int barrier = 2;  // Gemm has the first
  static constexpr auto precision =
      requires { requires Config::tf32; } ? Precision::high : Precision::highest;

  // Past the live K, TMA loads whatever is there. Zero times NaN is NaN, so both operands lose it.
  template <class ViewA, class ViewB>
  static VIDRIAL_FN void multiply_start_of_tile(Sums& sums, ViewA a, ViewB b, int length,
                                                bool keep) {
    const auto slice = [](auto view, int i) { return view.template col_group<mma_depth>(i); };
    if (const int last = length / mma_depth, live = length % mma_depth; live) {
      zero_from_column(slice(a, last), live), zero_from_column(slice(b, last), live);
      arch::fence_shared_for_async();
      arch::named_barrier_wait(barrier, Config::warpgroups * warpgroup_threads);
    }
#pragma unroll 1
    for (int i = 0; i < ceil_div(length, mma_depth); ++i) {
      gemm_add<precision>(sums, slice(a, i), slice(b, i), keep || i > 0);
    }
  }

  // Warpgroups that share a tile all write the same values to it, before any multiplies.
  template <class View>
  static VIDRIAL_FN void zero_from_column(View view, int col) {
    constexpr int rows = cute::gcd(View::rows, mma_rows);
    unroll<View::rows / rows>([&](int group) {
      Fragment<T, MmaPartition<rows, View::cols>> part;
      load(part, view.template row_group<rows>(group));
      fill_from_column(part, T(0.f), [&](int) { return col; });
      store(view.template row_group<rows>(group), part);
    });
  }
};

template <class Config, class Base = PlainTiles<Config>>
struct TwoMatrices : Base {
  using A = typename Base::A;
  using B = typename Base::B;
  const typename A::Tensor& a;
  const typename B::Tensor& b;

  static VIDRIAL_FN TwoMatrices assemble(const typename A::Tensor& a, const typename B::Tensor& b) {
    return {{}, a, b};
  }

  VIDRIAL_FN void prefetch_maps() const { a.prefetch_map(), b.prefetch_map(); }
  VIDRIAL_FN void prefetch(const Task& task, int k) const {
    A::prefetch(a, task.batch, task.corner.row, k);
  }

  // `how` is the stage's barrier, or a CopyPart.
  VIDRIAL_FN void load(auto& stage, const Task& task, int k, auto& how) const {
    A::load(a, stage.a.view(), task.batch, task.corner.row, k, how, task.of_a);
    B::load(b, stage.b.view(), task.batch, task.corner.col, k, how, task.of_b);
  }
};

}  // namespace vidrial::matmul

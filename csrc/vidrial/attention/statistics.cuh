// What the backward knows about each query, and the two ways for it to reach a tile of scores.
#pragma once

#include <vidrial/attention/remainder.cuh>
#include <vidrial/attention/tile_iterator.cuh>
#include <vidrial/core.cuh>

namespace vidrial::attention {

// The planes of a (batch, head, plane, query) tensor. The forward saves the first two, as
// OnlineSoftmax::Totals defines them. A query's delta is what the gradient of each of its weights
// is measured from: out . d_out, less the gradient of the log-sum-exp.
enum Plane { shifts, offsets, deltas, planes };

template <class T, class P>
VIDRIAL_FN void add_row_products(PerRow<float, P>& sum, const Fragment<T, P>& out,
                                 const Fragment<int8_t, P>& remainder,
                                 const Fragment<T, P>& d_out) {
  auto x = convert<float>(out), y = convert<float>(d_out);
  if constexpr (is_half<T>) x = with_remainder(out, remainder);
  for_each_element<P>([&](Element e) { sum[e] = fmaf(x[e], y[e], sum[e]); });
}

// The same from views of any width, P::cols at a time. A float32 output has no remainder.
template <class P, class T, int Vector, int RemainderVector>
VIDRIAL_FN PerRow<float, P> row_products(GlobalView<const T, Vector> out,
                                         GlobalView<const int8_t, RemainderVector> remainder,
                                         GlobalView<const T, Vector> d_out) {
  PerRow<float, P> sum(0);
#pragma unroll 1
  for (int col = 0; col < out.cols; col += P::cols) {
    Fragment<T, P> values, gradients;
    Fragment<int8_t, P> rest;
    load(values, out.from(0, col));
    if constexpr (is_half<T>) load(rest, remainder.from(0, col));
    load(gradients, d_out.from(0, col));
    add_row_products(sum, values, rest, gradients);
  }
  return sum;
}

struct StatisticsTensors {
  const Global<const float, 3>& d_lse;  // or None
  const Global<const float, 4>& saved;
  const Global<float, 4>& all;

  static VIDRIAL_FN StatisticsTensors assemble(const Global<const float, 3>& d_lse,
                                               const Global<const float, 4>& saved,
                                               const Global<float, 4>& all) {
    return {d_lse, saved, all};
  }

  // Writes all the planes of these rows, and returns them too. dot() gives this thread's share of
  // out . d_out, and is called once the other loads are under way.
  template <class P, class Queries, class F>
  VIDRIAL_FN auto complete(const Work& work, Queries queries, F&& dot) const {
    const auto own = [&](const auto& tensor, auto... plane) {
      return rows_of(tensor.column(work.batch, work.head, int(plane)...), queries).from(work.row);
    };
    const auto shift = load_rows<P>(own(saved, shifts));
    auto offset = load_rows<P>(own(saved, offsets));
    const auto lse_gradient = d_lse ? load_rows<P>(own(d_lse)) : PerRow<float, P>(0);

    auto delta = combine_threads<P>(dot(), Sum{});
    for_each_row<P>([&](Element e) {
      // A row with no key must give zeros, whatever gradient its log-sum-exp of -inf was handed.
      const bool empty = offset[e] == -infinity;
      delta[e] = empty ? 0 : delta[e] - lse_gradient[e];
      offset[e] = empty ? 0 : offset[e];
    });
    const cuda::std::array found{shift, offset, delta};
    unroll<planes>([&](int plane) { store_rows<P>(own(all, plane), found[plane]); });
    return found;
  }
};

// When rows are queries, the pass finds their statistics as it comes to them. `Out` is a Tma.
template <int Cols, class Out, bool Aligned>
class RowStatistics {
  using P = MmaPartition<mma_rows, Cols>;

 public:
  using Remainder = Global<const int8_t, 4, Aligned ? 8 : 1>;

  struct Tensor : StatisticsTensors {
    const Out& out;
    const Remainder& remainder;

    static VIDRIAL_FN Tensor assemble(const Out& out, const Remainder& remainder,
                                      const StatisticsTensors& others) {
      return {others, out, remainder};
    }
  };
  using Shared = NoPipeline;

  struct Loader {
    const Tensor& tensor;

    VIDRIAL_FN Loader(Shared&, const Tensor& tensor) : tensor(tensor) {}
    template <class Queries>
    VIDRIAL_FN void push(const Work&, Step, Queries) {}

    // Brings what `begin` reads into the L2 cache.
    template <class Queries>
    VIDRIAL_FN void prefetch(const Work& work, Queries queries) const {
      if (arch::elect_one())
        rows_of(tensor.out, queries).prefetch({work.batch, work.head, work.row, 0});
      const auto saved = rows_of(tensor.saved.matrix(work.batch, work.head).transposed(), queries);
      const auto [plane, group] = unravel(lane_index(), 2);
      const Place p{work.row + group * (mma_rows * 2 / warp_threads), plane};
      if (saved.contains(p)) arch::prefetch(&saved[p]);
      const auto remainder = rows_of(tensor.remainder.matrix(work.batch, work.head), queries);
#pragma unroll 1
      for (Place line{work.row + lane_index(), 0}; line.row < work.row + mma_rows;
           line.row += warp_threads) {
        if (remainder.contains(line)) arch::prefetch(&remainder[line]);
      }
    }
  };

  VIDRIAL_FN RowStatistics(Shared&, const Tensor& tensor) : tensor(tensor) {}

  template <class Queries, class T, int Size, class Offsets, int Swizzle>
  VIDRIAL_FN void begin(const Work& work, Queries queries,
                        SharedView<T, mma_rows, Size, Offsets, Swizzle> d_out_tile) {
    const Global<const T, 4, Aligned ? 8 : 1> outputs{tensor.out.global().raw};
    using Piece = WidePartition<mma_rows, 32>;
    Fragment<T, Piece> out[Size / 32], d_out;
    Fragment<int8_t, Piece> remainder[Size / 32];
    const auto piece = [&](const auto& whole, int i) {
      return rows_of(whole.matrix(work.batch, work.head), queries).from(work.row, 32 * i);
    };
    unroll<Size / 32>([&](int i) {
      load(out[i], piece(outputs, i)), load(remainder[i], piece(tensor.remainder, i));
    });
    values = tensor.template complete<Piece>(work, queries, [&] {
      PerRow<float, P> sum(0);
      unroll<Size / 32>([&](int i) {
        load(d_out, d_out_tile.template col_group<32>(i));
        add_row_products(sum, out[i], remainder[i], d_out);
        // Or the compiler loads all the pieces first, and runs out of registers.
        for_each_row<P>([&](Element row) { arch::pin(sum[row]); });
      });
      return sum;
    });
    __syncwarp();
  }

  // Where no whole tile of d_out is resident.
  template <class Queries>
  VIDRIAL_FN void begin(const Work& work, Queries queries, const Out& d_out) {
    using Piece = WidePartition<mma_rows, 64>;
    const auto own = [&](const auto& whole) {
      return rows_of(whole.matrix(work.batch, work.head), queries).from(work.row);
    };
    const auto in_runs = [&]<class T, int Vector>(const Global<T, 4, Vector>& x) {
      return own(Global<T, 4, Aligned ? Vector : 1>{x.raw});
    };
    values = tensor.template complete<Piece>(work, queries, [&] {
      return row_products<Piece>(in_runs(tensor.out.global()), own(tensor.remainder),
                                 in_runs(d_out.global()));
    });
    __syncwarp();
  }

  VIDRIAL_FN void wait() const {}
  VIDRIAL_FN void advance() {}
  VIDRIAL_FN void release_previous() {}
  VIDRIAL_FN PerRow<float, P> operator[](Plane plane) const { return values[plane]; }

  VIDRIAL_FN bool any_shift() const {
    bool any = false;
    for_each_row<P>([&](Element row) { any |= values[shifts][row] != 0; });
    return any_lane(any);
  }

 private:
  const Tensor& tensor;
  cuda::std::array<PerRow<float, P>, planes> values;
};

// When columns are queries, they stream through a pipeline beside those queries. TMA can neither
// start nor stop in the middle of 16 bytes, so Ragged ones come word by word.
template <int Cols, bool Ragged, int LoadingWarps>
class ColumnStatistics {
 public:
  using Tensor = conditional_t<Ragged, Global<const float, 4>,
                               Tma<const float, 4, planes, Cols, LoadingWarps>>;
  using Tile = SharedTile<float, planes, Cols>;
  static constexpr int stages = LoadingWarps == 1 ? 3 : 2;
  using Shared = PipelineFor<LoadingWarps, Tile, stages>;

  struct Loader {
    PipelineProducer<Shared> tiles;
    const Tensor& tensor;

    VIDRIAL_FN Loader(Shared& shared, const Tensor& tensor) : tiles(shared), tensor(tensor) {}
    VIDRIAL_FN void push(const Work& work, Step step, AllRows) {
      tiles.push(tensor, {work.batch, step.head, 0, step.col()});
    }
    VIDRIAL_FN void push(const Work& work, Step step, Range queries) {
      tiles.push_together(0, {}, [&](Tile& tile, arch::Barrier& done) {
        const auto by_query = rows_of(tensor.matrix(work.batch, step.head).transposed(), queries);
        load_async(tile.view(), by_query.from(step.col()).transposed(), done);
      });
    }
  };

  VIDRIAL_FN ColumnStatistics(Shared& shared, const Tensor&) : tiles(shared) {}

  VIDRIAL_FN bool try_wait() const { return tiles.try_wait(); }
  VIDRIAL_FN void wait() const { tiles.wait(); }
  VIDRIAL_FN void advance() { tiles.advance(); }
  VIDRIAL_FN void release_previous() { tiles.release_previous(); }

  VIDRIAL_FN Accumulator<Cols> operator[](Plane plane) const {
    Accumulator<Cols> values;
    load(values, tiles.tile().template repeated_row<mma_rows>(plane));
    return values;
  }

  VIDRIAL_FN bool any_shift() const { return any_lane(own_shifts()); }

  // The bits of four of them in each lane.
  VIDRIAL_FN int own_shifts() const {
    static_assert(Cols <= 4 * warp_threads);
    const Place four{shifts, min(4 * lane_index(), Cols - 4)};
    const int4 bits = *detail::shared_pointer<int4>(tiles.tile(), four);
    return bits.x | bits.y | bits.z | bits.w;
  }

 private:
  PipelineConsumer<Shared> tiles;
};

}  // namespace vidrial::attention

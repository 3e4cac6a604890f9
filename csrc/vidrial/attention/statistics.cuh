// What the backward knows about each query, and the two ways for it to reach a tile of scores.
#pragma once

#include <vidrial/attention/walk.cuh>
#include <vidrial/core.cuh>

namespace vidrial::attention {

// The planes of a (batch, head, plane, query) tensor. The forward writes the first two, as
// OnlineSoftmax::Totals defines them, and Deltas adds the third.
enum Plane { shifts, offsets, deltas, planes };

// When rows are queries, a thread keeps those of its rows in registers.
template <int Cols>
class RowStatistics {
  using P = MmaPartition<mma_rows, Cols>;

 public:
  using Tensor = Global<const float, 4>;
  using Shared = NoRing;

  struct Loader {
    VIDRIAL_FN Loader(Shared&, const Tensor&) {}
    template <class Queries>
    VIDRIAL_FN void push(const Work&, Step, Queries) {}
  };

  VIDRIAL_FN RowStatistics(Shared&, const Tensor& tensor) : tensor(tensor) {}

  template <class Queries>
  VIDRIAL_FN void begin(const Work& work, Queries queries) {
    unroll<planes>([&](int plane) {
      const auto column = tensor.column(work.batch, work.head, plane);
      values[plane] = load_rows<P>(rows_of(column, queries).from(work.row));
    });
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
  PerRow<float, P> values[planes];
};

// When columns are queries, they stream through a ring beside those queries. TMA can neither
// start nor stop in the middle of 16 bytes, so Ragged ones come word by word.
template <int Cols, bool Ragged, int LoadingWarps>
class ColumnStatistics {
 public:
  using Tensor = conditional_t<Ragged, Global<const float, 4>,
                               Tma<const float, 4, planes, Cols, LoadingWarps>>;
  using Tile = SharedTile<float, planes, Cols>;
  static constexpr int stages = 3;
  using Shared = RingFor<LoadingWarps, Tile, stages>;

  struct Loader {
    RingWriter<Shared> tiles;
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

  template <class Keys>
  VIDRIAL_FN void begin(const Work&, Keys) {}
  VIDRIAL_FN void wait() const { tiles.wait(); }
  VIDRIAL_FN void advance() { tiles.advance(); }
  VIDRIAL_FN void release_previous() { tiles.release_previous(); }

  VIDRIAL_FN Accumulator<Cols> operator[](Plane plane) const {
    Accumulator<Cols> values;
    load(values, tiles.tile().template repeated_row<mma_rows>(plane));
    return values;
  }

  // Each lane looks at four columns.
  VIDRIAL_FN bool any_shift() const {
    static_assert(Cols <= 4 * warp_threads);
    const Place four{shifts, min(4 * lane_index(), Cols - 4)};
    const int4 bits = *detail::shared_pointer<int4>(tiles.tile(), four);
    return any_lane(bits.x | bits.y | bits.z | bits.w);
  }

 private:
  RingReader<Shared> tiles;
};

}  // namespace vidrial::attention

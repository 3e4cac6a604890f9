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
    VIDRIAL_FN void push(const Work&, Step) {}
  };

  VIDRIAL_FN RowStatistics(Shared&, const Tensor& tensor) : tensor(tensor) {}

  VIDRIAL_FN void begin(const Work& work) {
    unroll<planes>([&](int plane) {
      values[plane] = load_rows<P>(tensor.column(work.batch, work.head, plane).from(work.row));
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

// When columns are queries, they stream through a ring beside those queries.
template <int Cols>
class ColumnStatistics {
 public:
  using Tensor = Tma<const float, 4, planes, Cols>;
  static constexpr int stages = 3;
  using Shared = Ring<typename Tensor::Tile, stages>;

  struct Loader {
    RingWriter<typename Tensor::Tile, stages, NoNote> tiles;
    const Tensor& tensor;

    VIDRIAL_FN Loader(Shared& shared, const Tensor& tensor) : tiles(shared), tensor(tensor) {}
    VIDRIAL_FN void push(const Work& work, Step step) {
      tiles.push(tensor, {work.batch, step.head, 0, step.col()});
    }
  };

  VIDRIAL_FN ColumnStatistics(Shared& shared, const Tensor&) : tiles(shared) {}

  VIDRIAL_FN void begin(const Work&) {}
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

// Partitions: which thread holds which element of a tile.
#pragma once

#include <vidrial/core/layout.cuh>

namespace vidrial {

// Threads(thread) + Values(value) is a column-major index into a Rows x Cols tile.
// Loads, stores, reductions and masks derive all that they need from these two layouts.
template <int Rows, int Cols, class ThreadLayout, class ValueLayout>
struct Partition {
  using Threads = ThreadLayout;
  using Values = ValueLayout;
  static constexpr int rows = Rows, cols = Cols;
  static constexpr int threads = cute::size(Threads{}), values = cute::size(Values{});
  static_assert(threads * values == Rows * Cols,
                "a partition must hold each element once: in a RowMajorPartition, ThreadRows must "
                "divide Rows and ThreadCols * Run must divide Cols, and an MmaPartition needs "
                "multiples of 16 rows and 8 columns");

 private:
  using ToRow = Layout<Ints<Rows, Cols>, Ints<1, 0>>;
  using ToCol = Layout<Ints<Rows, Cols>, Ints<0, 1>>;
  using ThreadRow = decltype(cute::composition(ToRow{}, Threads{}));
  using ThreadCol = decltype(cute::composition(ToCol{}, Threads{}));
  using ValueRow = decltype(cute::composition(ToRow{}, Values{}));
  using ValueCol = decltype(cute::composition(ToCol{}, Values{}));
  using ValueSlot = decltype(cute::make_layout_like(ValueRow{}));

 public:
  // An element lies at the origin of its thread plus the offset of its value.
  static constexpr VIDRIAL_FN Place origin(unsigned thread) {
    return {int(ThreadRow{}(thread)), int(ThreadCol{}(thread))};
  }
  static constexpr VIDRIAL_FN Place offset(unsigned value) {
    return {int(ValueRow{}(value)), int(ValueCol{}(value))};
  }
  static VIDRIAL_FN unsigned thread() { return threadIdx.x % threads; }
  static VIDRIAL_FN Place origin() { return origin(thread()); }

  // The rows in which one thread has values are its "slots".
  static constexpr int slots = cute::cosize(ValueSlot{});
  static constexpr VIDRIAL_FN int slot_of(unsigned value) { return ValueSlot{}(value); }

  // How many consecutive values are neighbours in a row: the widest vector that a thread can move.
  static constexpr int run = [] {
    using First = decltype(cute::layout<0>(cute::flatten(cute::coalesce(Values{}))));
    return First{}(1) == Rows ? int(cute::size(First{})) : 1;
  }();

  // The bits of a thread's number that do not change its rows.
  static constexpr int row_sharing_bits = [] {
    int bits = 0;
    for (int bit = 1; bit < threads; bit *= 2) bits |= ThreadRow{}(bit) == 0 ? bit : 0;
    return bits;
  }();
};

// The tensor cores' accumulator, with Rows / 16 warps stacked. Read sixteen columns at a time, it
// is also the layout of their 16-bit A operand, so one product's result can feed the next. An 8-bit
// operand has a Run of 4.
template <int Rows, int Cols, int Run = 2>
using MmaPartition =
    Partition<Rows, Cols, Layout<Ints<4, 8, Rows / 16>, Ints<Run * Rows, 1, 16>>,
              Layout<Ints<Run, 2, Cols / (4 * Run)>, Ints<Rows, 8, 4 * Run * Rows>>>;

template <class T>
inline constexpr int mma_run = sizeof(T) == 1 ? 4 : 2;

// Each thread has the rows that it has in MmaPartition, but runs of eight columns.
template <int Rows, int Cols>
using WidePartition = Partition<Rows, Cols, Layout<Ints<4, 8, Rows / 16>, Ints<8 * Rows, 1, 16>>,
                                Layout<Ints<8, 2, Cols / 32>, Ints<Rows, 8, 32 * Rows>>>;

// A grid of ThreadRows x ThreadCols threads, each with Run neighbours in a row, repeated over the
// tile. Consecutive threads are neighbours, so accesses to a row-major tensor coalesce.
template <int Rows, int Cols, int ThreadRows, int ThreadCols, int Run>
using RowMajorPartition =
    Partition<Rows, Cols, Layout<Ints<ThreadCols, ThreadRows>, Ints<Run * Rows, 1>>,
              Layout<Ints<Run, Cols / (ThreadCols * Run), Rows / ThreadRows>,
                     Ints<Rows, ThreadCols * Run * Rows, ThreadRows>>>;

}  // namespace vidrial

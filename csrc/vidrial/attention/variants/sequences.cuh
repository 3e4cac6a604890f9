// The Sequence policy: which rows of its tensors belong to a sequence. As in Band, "rows" and
// "cols" are those of the scores, and so queries and keys in either order.
#pragma once

#include <vidrial/attention/tile_iterator.cuh>
#include <vidrial/core/counter.cuh>
#include <vidrial/scheduler/live.cuh>

namespace vidrial::attention {

struct DenseSequences {
  using Assignment = Work;
  int batches, row_count, col_count;
  const Counters& counters;  // or None

  static VIDRIAL_FN DenseSequences assemble(int batches, int rows, int cols,
                                            const Counters& counters) {
    return {batches, rows, cols, counters};
  }

  VIDRIAL_FN AllRows rows(const Work&) const { return {row_count}; }
  VIDRIAL_FN AllRows cols(const Work&) const { return {col_count}; }
  VIDRIAL_FN int cols_before(const Work& work) const { return work.batch * col_count; }
  VIDRIAL_FN int band_shift(const Work&) const { return 0; }  // the host has applied it
};

// The device holds each sequence's length, or else, if they are `packed`, its offset in a batch of
// one. The launcher gives such a batch a stride of 0, so a sequence's number may still index it.
struct RaggedSequences {
  // Work that says where its sequence lies, which saves looking that up again.
  struct Assignment : Work {
    Range rows, cols;

    VIDRIAL_FN Assignment read() const { return {Work::read(), rows, cols}; }
  };

  int batches, row_capacity, col_capacity;
  bool packed, top_left;
  const Integers<1>& row_sizes;
  const Integers<1>& col_sizes;
  const Counters& counters;

  static VIDRIAL_FN RaggedSequences assemble(int batches, int rows, int cols, bool packed,
                                             bool top_left, const Integers<1>& row_sizes,
                                             const Integers<1>& col_sizes,
                                             const Counters& counters) {
    return {batches, rows, cols, packed, top_left, row_sizes, col_sizes, counters};
  }

  VIDRIAL_FN Range rows(const Work& work) const {
    return range(row_sizes, work.batch, row_capacity);
  }
  VIDRIAL_FN Range cols(const Work& work) const {
    return range(col_sizes, work.batch, col_capacity);
  }
  VIDRIAL_FN Range rows(const Assignment& work) const { return work.rows; }
  VIDRIAL_FN Range cols(const Assignment& work) const { return work.cols; }
  VIDRIAL_FN Assignment assign(const Work& work) const { return {work, rows(work), cols(work)}; }

  // Those of the earlier sequences, live or not.
  VIDRIAL_FN int cols_before(const Assignment& work) const {
    return packed ? work.cols.begin : work.batch * col_capacity;
  }

  template <class W>
  VIDRIAL_FN int band_shift(const W& work) const {
    return top_left ? 0 : cols(work).size() - rows(work).size();
  }

  VIDRIAL_FN RaggedSequences transposed() const {
    return {batches, col_capacity, row_capacity, packed, top_left, col_sizes, row_sizes, counters};
  }

  // Offsets that fall name no sequences, and all results are NaN. A whole warp must ask.
  VIDRIAL_FN bool offsets_fall() const {
    return packed && (row_sizes.falls(batches + 1, row_capacity) ||
                      col_sizes.falls(batches + 1, col_capacity));
  }

  // Calls f(batch, head, rows, filler) for this worker's share of the rows that are in no sequence.
  // The filler is zero or NaN.
  template <class F>
  VIDRIAL_FN void for_each_dead(Worker worker, int heads, F&& f) const {
    constexpr int chunk = 32;
    const int most = offsets_fall() ? 0 : row_capacity;
    const auto gap = [&](int number) {
      const int edge = row_sizes.live_size(packed && number ? batches : number, most);
      return packed && !number ? Range{0, edge} : Range{edge, row_capacity};
    };
    const auto count = [&](int number) { return heads * ceil_div(gap(number).size(), chunk); };
    for_each_round_robin(worker, packed ? 2 : batches, count, [&](Job job) {
      const auto [head, index] = unravel(job.tile, heads);
      const auto [begin, end] = gap(job.problem);
      f(job.problem, head, Range{begin + index * chunk, min(begin + (index + 1) * chunk, end)},
        most ? 0 : not_a_number);
    });
  }

 private:
  VIDRIAL_FN Range range(const Integers<1>& sizes, int batch, int capacity) const {
    const int begin = packed * sizes.live_size(batch, capacity);
    return {begin, sizes.live_size(batch + packed, capacity)};
  }
};

}  // namespace vidrial::attention

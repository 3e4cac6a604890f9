// How a sequence falls into chunks, and the chunks into the jobs of a persistent grid.
#pragma once

#include <vidrial/core.cuh>

namespace vidrial::retention {

// The queries of chunk m read a state that holds the keys before boundary(m), and see the later
// keys directly. A weight that comes through features is only accurate relative to |q|^2 |k|^2, so
// the boundary lags by a tile: every query then has enough exact weights.
inline constexpr int lag = mma_rows;

// The chunks of the queries, or those of the keys. ops/retention/chunks.py has the same in Python.
struct Side {
  int size, count, length;
  bool keys;
  // Else the first chunk's queries have no state to read, or nobody reads the last chunk's keys.
  bool whole;

  static VIDRIAL_FN Side assemble(int size, int count, int length, bool keys, bool whole) {
    return {size, count, length, keys, whole};
  }

  VIDRIAL_FN int boundary(int chunk) const {
    return chunk == count ? length : max(chunk * size - lag, 0);
  }
  VIDRIAL_FN Range queries(int chunk) const {
    return {chunk * size, min(chunk * size + size, length)};
  }
  VIDRIAL_FN Range rows(int chunk) const {
    return keys ? Range{boundary(chunk), boundary(chunk + 1)} : queries(chunk);
  }
  VIDRIAL_FN int shift() const { return keys && count > 1 ? lag : 0; }
  VIDRIAL_FN int chunk_of(int row) const { return min((row + shift()) / size, count - 1); }

  // The chunks that read a state, and their rows. A tensor of such rows starts with the first.
  VIDRIAL_FN Range chunks() const { return {!keys && !whole, count - (keys && !whole)}; }
  VIDRIAL_FN Range span() const {
    return {chunks().begin * size, keys && !whole ? boundary(count - 1) : length};
  }
};

// Some rows of one chunk.
struct Work {
  int batch = -1, head, chunk;
  Range rows;

  VIDRIAL_FN explicit operator bool() const { return batch >= 0; }
  // It may be empty.
  VIDRIAL_FN Work share_of(int warpgroup) const {
    const int row = rows.begin + warpgroup * mma_rows;
    return {batch, head, chunk, {row, min(row + mma_rows, rows.end)}};
  }
};

// Calls f(work) for this block's share of the side's span, in pieces of up to Rows.
template <class Scheduler, int Rows, class F>
VIDRIAL_FN void for_each_work(const Side& side, int batches, int heads, F&& f) {
  // The last chunk of keys may be longer than the others, and then counts as two.
  const int first = side.chunks().begin, end = side.span().end;
  const int stretches = ceil_div(end + side.shift(), side.size) - first;
  const int pieces = ceil_div(min(side.size, end), Rows);
  Scheduler scheduler(batches * heads * stretches, pieces, blockIdx.x, gridDim.x);
  while (const Job job = scheduler.next()) {
    const auto [head, batch, stretch] = unravel(job.problem, heads, batches);
    const int start = (first + stretch) * side.size - side.shift();
    // A scheduler expects the longest piece last.
    const int row = max(start, 0) + (side.keys ? pieces - 1 - job.tile : job.tile) * Rows;
    const Range rows{row, min(row + Rows, min(start + side.size, end))};
    if (rows.size() > 0) f(Work{batch, head, min(first + stretch, side.count - 1), rows});
  }
}

}  // namespace vidrial::retention

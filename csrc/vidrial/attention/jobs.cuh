// How a producer finds its next Rows rows. Later rows are taken to cost more if the schedule is
// Balanced, or earlier ones if they are keys.
#pragma once

#include <vidrial/attention/sequences.cuh>
#include <vidrial/core/pipeline.cuh>
#include <vidrial/core/roles.cuh>

namespace vidrial::attention {

template <class Sequences, int Rows, bool Balanced, bool RowsAreKeys>
class Jobs;

// Sequences of one length are dealt out in advance.
template <int Rows, bool Balanced, bool RowsAreKeys>
class Jobs<DenseSequences, Rows, Balanced, RowsAreKeys> {
 public:
  using Shared = NoRing;

  VIDRIAL_FN Jobs(Shared&, const DenseSequences& sequences, unsigned heads)
      : heads(heads),
        tiles(ceil_div(sequences.row_count, Rows)),
        schedule(sequences.batches * heads, tiles, blockIdx.x, gridDim.x) {}

  VIDRIAL_FN Work next() {
    const Job job = schedule.next();
    if (!job) return {};
    const auto [head, batch] = unravel(job.problem, heads);
    return {batch, head, (RowsAreKeys ? tiles - 1 - job.tile : job.tile) * Rows};
  }

  VIDRIAL_FN void ask_for_next() {}

 private:
  const unsigned heads;
  const int tiles;
  conditional_t<Balanced, BalancedSchedule, InOrderSchedule> schedule;
};

// No rule deals ragged ones evenly, so each block draws a ticket when it is nearly done. A spare
// warp does that and the arithmetic, for which the producer has neither the time nor the registers.
template <int Rows, bool Balanced, bool RowsAreKeys>
class Jobs<RaggedSequences, Rows, Balanced, RowsAreKeys> {
  using Assignment = RaggedSequences::Assignment;

 public:
  using Shared = Ring<Absent, 1, Assignment>;

  VIDRIAL_FN Jobs(Shared& shared, const RaggedSequences&, unsigned /*heads*/) : jobs(shared) {}

  VIDRIAL_FN Assignment next() {
    jobs.wait();
    return jobs.note().read();
  }

  // Call it once for each job, before its last step. Any earlier, a busy block would draw the job.
  VIDRIAL_FN void ask_for_next() { jobs.pop_unfenced(); }

  static VIDRIAL_FN void hand_out(Shared& shared, const RaggedSequences& sequences,
                                  unsigned heads) {
    Described described([&](int batch) {
      return Extent{sequences.rows(Work{batch}), sequences.cols(Work{batch})};
    });
    const auto count = [&](int batch) { return heads * described.own(batch).tiles(); };
    const Counter counter(sequences.counters, 0);
    RingWriter jobs(shared);
    Numbering numbering;

    for (unsigned number = blockIdx.x;;) {
      const Job job = numbering.find(number, sequences.batches, count);
      jobs.push_note(job ? assignment(job, described.found(job.problem), heads) : Assignment{});
      if (number == blockIdx.x && lane_index() == 0) counter.open();
      if (!job) break;
      jobs.free_stage();
      number = gridDim.x + uniform(lane_index() == 0 ? counter.take_ticket() : 0);
    }
    if (lane_index() == 0) counter.leave(gridDim.x);
  }

 private:
  struct Extent {
    Range rows, cols;

    VIDRIAL_FN unsigned tiles() const { return ceil_div(rows.size(), Rows); }
  };

  // The dearest tiles come first, among just enough heads to fill the grid twice.
  static VIDRIAL_FN Assignment assignment(Job job, Extent extent, unsigned heads) {
    const unsigned tiles = extent.tiles(), together = Balanced ? ceil_div(2 * gridDim.x, tiles) : 1;
    const auto [head, tile] = in_bands(heads * tiles - 1 - job.tile, together, heads, tiles);
    return {{job.problem, head, int(RowsAreKeys ? tiles - 1 - tile : tile) * Rows},
            extent.rows,
            extent.cols};
  }

  RingReader<Shared> jobs;
};

}  // namespace vidrial::attention

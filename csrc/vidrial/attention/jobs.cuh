// How a producer finds its next Rows rows. Later rows are taken to cost more if the schedule is
// Balanced, or earlier ones if they are keys.
#pragma once

#include <vidrial/attention/sequences.cuh>
#include <vidrial/core/pipeline.cuh>
#include <vidrial/core/roles.cuh>

namespace vidrial::attention {

// Sequences of one length may be dealt out in advance.
template <int Rows, bool Balanced, bool RowsAreKeys>
class DealtJobs {
 public:
  using Shared = NoRing;

  VIDRIAL_FN DealtJobs(const Shared&, const DenseSequences& sequences, unsigned heads)
      : heads(heads),
        problems(sequences.batches * heads),
        tiles(ceil_div(sequences.row_count, Rows)),
        schedule(problems, tiles, blockIdx.x, gridDim.x) {}

  VIDRIAL_FN Work next() { return work_of(schedule.next()); }
  VIDRIAL_FN unsigned count() const { return problems * tiles; }
  VIDRIAL_FN Work for_ticket(unsigned number) const {
    return work_of(dearest_first(number, problems, tiles, gridDim.x));
  }

  VIDRIAL_FN void ask_for_next() {}
  static VIDRIAL_FN void hand_out(Shared&, const DenseSequences&, unsigned /*heads*/) {}

 private:
  // The keys' pass starts where the queries' has ended, and so finds its tiles in the L2 cache.
  VIDRIAL_FN Work work_of(Job job) const {
    if (!job) return {};
    const auto [head, batch] =
        unravel(RowsAreKeys ? problems - 1 - job.problem : job.problem, heads);
    return {batch, head, (RowsAreKeys ? tiles - 1 - job.tile : job.tile) * Rows};
  }

  const unsigned heads, problems;
  const int tiles;
  conditional_t<Balanced, BalancedSchedule, InOrderSchedule> schedule;
};

// Or else each block draws a ticket when it is nearly done. A spare warp does that and the
// arithmetic, for which the producer has neither the time nor the registers.
template <class Sequences, int Rows, bool Balanced, bool RowsAreKeys>
class DrawnJobs {
  using Assignment = typename Sequences::Assignment;

 public:
  using Shared = Ring<Absent, 1, Assignment>;

  VIDRIAL_FN DrawnJobs(Shared& shared, const Sequences&, unsigned /*heads*/) : jobs(shared) {}

  VIDRIAL_FN Assignment next() {
    jobs.wait();
    return jobs.note().read();
  }

  // Call it once for each job, before its last step. Any earlier, a busy block would draw the job.
  VIDRIAL_FN void ask_for_next() { jobs.pop_unfenced(); }

  // A call with few jobs comes with no counter, whose delays it would feel.
  static VIDRIAL_FN void hand_out(Shared& shared, const DenseSequences& sequences, unsigned heads) {
    DealtJobs<Rows, Balanced, RowsAreKeys> dealt({}, sequences, heads);
    if (sequences.counters) {
      return draw(shared, sequences, dealt.count(),
                  [&](unsigned number) { return dealt.for_ticket(number); });
    }
    RingWriter jobs(shared);
    for (Work work{.row = 0}; work;) jobs.push_note(work = dealt.next());
  }

  static VIDRIAL_FN void hand_out(Shared& shared, const RaggedSequences& sequences,
                                  unsigned heads) {
    Described described([&](int batch) {
      return Extent{sequences.rows(Work{batch}), sequences.cols(Work{batch})};
    });
    const auto count = [&](int batch) { return heads * described.own(batch).tiles(); };
    bool falls = false;
    const Census jobs = census(sequences.batches, [&](int batch) {
      return falls |= described.own(batch).falls(), count(batch);
    });
    const int batches = any_lane(falls) ? 0 : sequences.batches;
    Numbering numbering;
    draw(shared, sequences, jobs.total, [&](unsigned number) {
      const Job job = numbering.find(number, batches, count);
      return job ? assignment(job, described.found(job.problem), heads) : Assignment{};
    });
  }

 private:
  // A block draws one ticket after each of its jobs.
  template <class F>
  static VIDRIAL_FN void draw(Shared& shared, const Sequences& sequences, unsigned job_count,
                              F&& for_ticket) {
    const Counter counter(sequences.counters, 0, job_count);
    RingWriter jobs(shared);
    for (unsigned number = blockIdx.x;;) {
      const Assignment job = for_ticket(number);
      jobs.push_note(job);
      if (!job) break;
      if (number == blockIdx.x && lane_index() == 0) counter.open();
      jobs.free_stage();
      number = gridDim.x + uniform(lane_index() == 0 ? counter.take_ticket() : 0);
    }
  }

  struct Extent {
    Range rows, cols;

    VIDRIAL_FN unsigned tiles() const { return ceil_div(rows.size(), Rows); }
    VIDRIAL_FN bool falls() const { return min(rows.size(), cols.size()) < 0; }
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

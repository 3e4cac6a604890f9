// How a producer finds its next Rows rows. Later rows are taken to cost more if the scheduler is
// Balanced, or earlier ones if they are keys.
#pragma once

#include <vidrial/attention/variants/sequences.cuh>
#include <vidrial/core/pipeline.cuh>
#include <vidrial/core/warp_roles.cuh>

namespace vidrial::attention {

// Sequences of one length need no counter: each block computes its own jobs.
template <int Rows, bool Balanced, bool RowsAreKeys>
class StaticTileScheduler {
 public:
  using Shared = NoPipeline;

  VIDRIAL_FN StaticTileScheduler(const Shared&, const DenseSequences& sequences, unsigned heads)
      : heads(heads),
        problems(sequences.batches * heads),
        tiles(ceil_div(sequences.row_count, Rows)),
        scheduler(problems, tiles, blockIdx.x, gridDim.x) {}

  VIDRIAL_FN Work next() { return work_of(scheduler.next()); }
  VIDRIAL_FN unsigned count() const { return problems * tiles; }
  VIDRIAL_FN Work job_at(unsigned number) const {
    return work_of(lpt_order(number, problems, tiles, gridDim.x));
  }

  VIDRIAL_FN void request_next() {}
  static VIDRIAL_FN void schedule_jobs(Shared&, const DenseSequences&, unsigned /*heads*/) {}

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
  conditional_t<Balanced, BalancedScheduler, InOrderScheduler> scheduler;
};

// Or else a block takes its next job from an atomic counter when it is nearly done. A spare warp
// does that and the arithmetic, for which the producer has neither the time nor the registers.
template <class Sequences, int Rows, bool Balanced, bool RowsAreKeys>
class DynamicTileScheduler {
  using Assignment = typename Sequences::Assignment;

 public:
  using Shared = Pipeline<Absent, 1, Assignment>;

  VIDRIAL_FN DynamicTileScheduler(Shared& shared, const Sequences&, unsigned /*heads*/)
      : jobs(shared) {}

  VIDRIAL_FN Assignment next() {
    jobs.wait();
    return jobs.metadata().read();
  }

  // Call it once for each job, before its last step. Any earlier, a busy block would take the job.
  VIDRIAL_FN void request_next() { jobs.pop_unfenced(); }

  // A call with few jobs comes with no counter, whose delays it would feel.
  static VIDRIAL_FN void schedule_jobs(Shared& shared, const DenseSequences& sequences,
                                       unsigned heads) {
    StaticTileScheduler<Rows, Balanced, RowsAreKeys> static_order({}, sequences, heads);
    if (sequences.counters) {
      return from_counter(shared, sequences, static_order.count(),
                          [&](unsigned number) { return static_order.job_at(number); });
    }
    PipelineProducer jobs(shared);
    for (Work work{.row = 0}; work;) jobs.push_metadata(work = static_order.next());
  }

  static VIDRIAL_FN void schedule_jobs(Shared& shared, const RaggedSequences& sequences,
                                       unsigned heads) {
    ProblemCache problem_cache([&](int batch) {
      return Extent{sequences.rows(Work{batch}), sequences.cols(Work{batch})};
    });
    const auto count = [&](int batch) { return heads * problem_cache.own(batch).tiles(); };
    bool falls = false;
    const TileCounts jobs = count_tiles(sequences.batches, [&](int batch) {
      return falls |= problem_cache.own(batch).falls(), count(batch);
    });
    const int batches = any_lane(falls) ? 0 : sequences.batches;
    TileLocator locator;
    from_counter(shared, sequences, jobs.total, [&](unsigned number) {
      const Job job = locator.find(number, batches, count);
      return job ? assignment(job, problem_cache.found(job.problem), heads) : Assignment{};
    });
  }

 private:
  // A block increments the counter once after each of its jobs.
  template <class F>
  static VIDRIAL_FN void from_counter(Shared& shared, const Sequences& sequences,
                                      unsigned job_count, F&& job_at) {
    const Counter counter(sequences.counters, 0, job_count);
    PipelineProducer jobs(shared);
    for (unsigned number = blockIdx.x;;) {
      const Assignment job = job_at(number);
      jobs.push_metadata(job);
      if (!job) break;
      if (number == blockIdx.x && lane_index() == 0) counter.open();
      jobs.free_stage();
      number = gridDim.x + uniform(lane_index() == 0 ? counter.fetch_increment() : 0);
    }
  }

  struct Extent {
    Range rows, cols;

    VIDRIAL_FN unsigned tiles() const { return ceil_div(rows.size(), Rows); }
    VIDRIAL_FN bool falls() const { return min(rows.size(), cols.size()) < 0; }
  };

  // The longest tiles come first, among just enough heads to fill the grid twice.
  static VIDRIAL_FN Assignment assignment(Job job, Extent extent, unsigned heads) {
    const unsigned tiles = extent.tiles(), together = Balanced ? ceil_div(2 * gridDim.x, tiles) : 1;
    const auto [head, tile] = rasterize(heads * tiles - 1 - job.tile, together, heads, tiles);
    return {{job.problem, head, int(RowsAreKeys ? tiles - 1 - tile : tile) * Rows},
            extent.rows,
            extent.cols};
  }

  PipelineConsumer<Shared> jobs;
};

}  // namespace vidrial::attention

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

// For jobs that wait for those with earlier rows. Even a block's first job comes from the counter,
// so an earlier job has always started, however few blocks are resident.
template <int Rows>
struct OrderedJobs {
  unsigned heads, problems, tiles, interleaved;

  VIDRIAL_FN OrderedJobs(const DenseSequences& sequences, unsigned heads, unsigned interleaved)
      : heads(heads),
        problems(sequences.batches * heads),
        tiles(ceil_div(sequences.row_count, Rows)),
        interleaved(interleaved) {}

  VIDRIAL_FN unsigned count() const { return problems * tiles; }
  VIDRIAL_FN Work operator()(unsigned number) const {
    const Job job = interleaved_order(number, problems, tiles, interleaved);
    const auto [head, batch] = unravel(job.problem, heads);
    return job ? Work{batch, head, job.tile * Rows} : Work{};
  }
};

// Those, for a block with no spare warp. All its threads call `next`, with a barrier between calls.
template <int Rows>
class OrderedTileScheduler {
 public:
  struct Shared : NoPipeline {
    Work job;
  };

  VIDRIAL_FN OrderedTileScheduler(Shared& shared, const DenseSequences& sequences, unsigned heads,
                                  unsigned interleaved)
      : shared(shared), sequences(sequences), jobs(sequences, heads, interleaved) {
    if (threadIdx.x == 0) counter().open();
  }

  VIDRIAL_FN Work next() {
    if (threadIdx.x == 0) shared.job = jobs(counter().fetch_increment());
    __syncthreads();
    return shared.job.read();
  }

 private:
  VIDRIAL_FN Counter counter() const { return {sequences.counters, 0, jobs.count() + gridDim.x}; }

  Shared& shared;
  const DenseSequences& sequences;
  const OrderedJobs<Rows> jobs;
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

  // The longest tiles come first, among just enough heads to fill the grid twice.
  static VIDRIAL_FN void schedule_jobs(Shared& shared, const RaggedSequences& sequences,
                                       unsigned heads) {
    by_sequence<false>(shared, sequences, heads, [&](unsigned number, unsigned tiles) {
      const unsigned together = Balanced ? ceil_div(2 * gridDim.x, tiles) : 1;
      const auto [head, tile] = rasterize(heads * tiles - 1 - number, together, heads, tiles);
      return Job{head, int(RowsAreKeys ? tiles - 1 - tile : tile)};
    });
  }

  // As OrderedJobs.
  static VIDRIAL_FN void schedule_in_order(Shared& shared, const DenseSequences& sequences,
                                           unsigned heads, unsigned interleaved) {
    const OrderedJobs<Rows> jobs(sequences, heads, interleaved);
    from_counter<true>(shared, sequences, jobs.count(), jobs);
  }

  static VIDRIAL_FN void schedule_in_order(Shared& shared, const RaggedSequences& sequences,
                                           unsigned heads, unsigned interleaved) {
    by_sequence<true>(shared, sequences, heads, [&](unsigned number, unsigned tiles) {
      return interleaved_order(number, heads, tiles, interleaved);
    });
  }

 private:
  // order(number, tiles) gives the head and the tile of one of a sequence's jobs.
  template <bool InOrder, class F>
  static VIDRIAL_FN void by_sequence(Shared& shared, const RaggedSequences& sequences,
                                     unsigned heads, F&& order) {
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
    from_counter<InOrder>(shared, sequences, batches ? jobs.total : 0, [&](unsigned number) {
      const auto [batch, within] = locator.find(number, batches, count);
      if (batch < 0) return Assignment{};
      const Extent extent = problem_cache.found(batch);
      const auto [head, tile] = order(within, extent.tiles());
      return Assignment{{batch, head, tile * Rows}, extent.rows, extent.cols};
    });
  }

  // A block increments the counter once after each of its jobs, and InOrder also before the first.
  template <bool InOrder = false, class F>
  static VIDRIAL_FN void from_counter(Shared& shared, const Sequences& sequences,
                                      unsigned job_count, F&& job_at) {
    const int slice = blockIdx.y;  // of Split-D, where each has all the jobs
    const Counter counter(sequences.counters, slice, job_count + InOrder * gridDim.x);
    const auto draw = [&] { return uniform(lane_index() == 0 ? counter.fetch_increment() : 0); };
    PipelineProducer jobs(shared);
    if (InOrder && lane_index() == 0) counter.open();
    for (unsigned number = InOrder ? draw() : blockIdx.x;;) {
      const Assignment job = job_at(number);
      jobs.push_metadata(job);
      if (!job) break;
      if (!InOrder && number == blockIdx.x && lane_index() == 0) counter.open();
      jobs.free_stage();
      number = !InOrder * gridDim.x + draw();
    }
  }

  struct Extent {
    Range rows, cols;

    VIDRIAL_FN unsigned tiles() const { return ceil_div(rows.size(), Rows); }
    VIDRIAL_FN bool falls() const { return min(rows.size(), cols.size()) < 0; }
  };

  PipelineConsumer<Shared> jobs;
};

}  // namespace vidrial::attention

// Schedulers for work whose amount is known only on the device. Every lane of a warp makes the same
// calls, and each warp that does so gets the same answers.
#pragma once

#include <vidrial/scheduler/static.cuh>

namespace vidrial {

struct TileCounts {
  unsigned total, largest;
};

// Of count(0), ..., count(problems - 1). The largest is at least 1, so that it can divide.
template <class Count>
VIDRIAL_FN TileCounts count_tiles(int problems, Count&& count) {
  TileCounts own{0, 1};
#pragma unroll 1
  for (int problem = lane_index(); problem < problems; problem += warp_threads) {
    const unsigned size = count(problem);
    own = {own.total + size, max(own.largest, size)};
  }
  return {__reduce_add_sync(~0u, own.total), __reduce_max_sync(~0u, own.largest)};
}

// Numbers the tiles of all problems in a row. Each lane knows one problem at a time.
class TileLocator {
 public:
  // The tile with this number, which must not be below the last one's. A false Job is past the end.
  template <class Count>
  VIDRIAL_FN Job find(unsigned number, int problems, Count&& count) {
    while (true) {
      if (const uint32_t holders = lanes_where(number - start < tiles)) {
        const int lane = __ffs(holders) - 1;
        return {first + lane, int(number - __shfl_sync(~0u, start, lane))};
      }
      if (first + warp_threads >= problems) return {};
      first += warp_threads;
      const unsigned before = __shfl_sync(~0u, start + tiles, warp_threads - 1);
      unsigned sum = tiles = first + lane_index() < problems ? count(first + lane_index()) : 0;
      unroll<5>([&](int bit) {
        const unsigned lower = __shfl_up_sync(~0u, sum, 1 << bit);
        sum += lane_index() >> bit ? lower : 0;
      });
      start = before + sum - tiles;
    }
  }

 private:
  int first = -warp_threads;
  unsigned start = 0, tiles = 0;
};

// What describe(problem) gave each lane last. It makes count_tiles, a TileLocator and the work that
// they find cost one read of memory between them, which counts in a kernel of a few microseconds.
template <class Describe>
class ProblemCache {
  using Description = cuda::std::invoke_result_t<Describe, int>;

 public:
  VIDRIAL_FN explicit ProblemCache(Describe describe) : describe(describe) {}

  // For a `count`.
  VIDRIAL_FN const Description& own(int problem) {
    if (problem != cached) cached = problem, description = describe(problem);
    return description;
  }

  // For the problem that a TileLocator has just found.
  VIDRIAL_FN Description found(int problem) const {
    int words[sizeof(Description) / sizeof(int)];
    memcpy(words, &description, sizeof(words));
    for (int& word : words) word = __shfl_sync(~0u, word, problem);
    Description result;
    memcpy(&result, words, sizeof(words));
    return result;
  }

 private:
  const Describe describe;
  int cached = -1;
  Description description;
};

// One of `count` that share some work.
struct Worker {
  unsigned index, count;

  // For a grid with `count` workers in each block.
  static VIDRIAL_FN Worker in_grid(unsigned index, unsigned count) {
    return {blockIdx.x + index * gridDim.x, count * gridDim.x};
  }
};

// Calls f(job) for this worker's tiles, which are every count-th.
template <class Count, class F>
VIDRIAL_FN void for_each_round_robin(Worker worker, int problems, Count&& count, F&& f) {
  TileLocator locator;
  for (unsigned number = worker.index; const Job job = locator.find(number, problems, count);
       number += worker.count) {
    f(job);
  }
}

// One block's part of a reduction. The parts lie in consecutive blocks.
struct Piece {
  int problem, reduction;
  Range steps;
  int first_block, parts;
  unsigned block;

  VIDRIAL_FN int part() const { return block - first_block; }
  // Where its parts may leave their results, one after the other. Two for each block are enough.
  VIDRIAL_FN int first_slot() const { return 2 * first_block; }
};

// What splitting a reduction costs, in its steps: once, and for each part.
struct MergeCost {
  int steps;
  float steps_a_part;
};

// Stream-K. Each problem has `reductions` reductions of describe(problem).steps() > 0 steps. They
// are laid end to end, and each block takes an equal stretch, however unequal they are. Fewer
// blocks work if that is faster. Calls f(piece, description) for this block's pieces.
// Several blocks may count as one `worker`, and then get the same pieces.
template <class Describe, class F>
VIDRIAL_FN void stream_k(int problems, unsigned reductions, Describe describe, MergeCost cost,
                         F&& f, Worker worker = Worker::in_grid(0, 1)) {
  ProblemCache problem_cache(describe);
  const auto count = [&](int problem) { return problem_cache.own(problem).steps(); };
  const auto [total, longest] = count_tiles(problems, count);
  unsigned share = max((total * reductions + worker.count - 1) / worker.count,
                       unsigned(arch::approximate_sqrt(longest * cost.steps_a_part)));
  // Where all are equally long, this share splits none.
  if (const unsigned whole = (share + longest - 1) / longest * longest; whole <= share + cost.steps)
    share = whole;

  TileLocator locator;
  const unsigned end = min((worker.index + 1) * share, total * reductions);
  for (unsigned at = worker.index * share; at < end;) {
    const Job job = locator.find(at, problems, [&](int i) { return reductions * count(i); });
    const auto description = problem_cache.found(job.problem);
    const auto [step, reduction] = unravel(job.tile, description.steps());
    const unsigned origin = at - step, first_block = origin / share;
    const unsigned last_block = (origin + description.steps() - 1) / share;
    at = min(origin + description.steps(), end);
    f(Piece{job.problem,
            reduction,
            {step, int(at - origin)},
            int(first_block),
            int(last_block - first_block + 1),
            worker.index},
      description);
  }
}

}  // namespace vidrial

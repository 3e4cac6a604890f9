// out = a b on Hopper, with sizes that may live on the device. The grid is persistent: one warp of
// a block streams tiles in by TMA, and each consumer warpgroup sums 64 rows of the output at a
// time.
#pragma once

#include <vidrial/matmul/tasks.cuh>

namespace vidrial::matmul {

// Where the parts of split tiles meet: a tile of sums for each block, and a counter for each warp.
struct Scratch {
  const Global<float, 3, 2>& sums;
  const Counters& counters;

  static VIDRIAL_FN Scratch assemble(const Global<float, 3, 2>& sums, const Counters& counters) {
    return {sums, counters};
  }
};

template <class Config>
class Consumer {
  using L = Layouts<Config>;
  using P = typename L::Sums::Partition;

 public:
  VIDRIAL_FN Consumer(typename L::Shared& shared, int warpgroup,
                      const typename L::Writer::Tensor& out, Scratch scratch)
      : shared(shared), warpgroup(warpgroup), out(out), scratch(scratch), stages(shared.stages()) {}

  VIDRIAL_FN void run(const Task& task) {
    const bool split = Config::split && task.parts > 1;
    if (split && lane_index() == 0) counter(task).open();
    multiply(uniform(task.k.size()));
    if (!split || gather_parts(task)) write(task);
    __syncwarp();
  }

 private:
  VIDRIAL_FN auto a_tile() const {
    return L::A::view(stages.tile()->a).template row_group<mma_rows>(warpgroup);
  }
  VIDRIAL_FN auto b_tile() const { return L::B::view(stages.tile()->b); }

  // Each product starts before the one before it has finished.
  VIDRIAL_FN void multiply(int length) {
    const int steps = length / L::depth, rest = length % L::depth;
    for_each_element<P>([&](Element e) { arch::forget(sums[e]); });
    for (int step = 0; step < steps; ++step) {
      stages.wait();
      gemm_add(sums, a_tile(), b_tile(), step > 0);
      gemm_wait<1>(sums);
      if (step > 0) stages.release_previous();
      stages.advance();
    }
    if (rest) {
      stages.wait();
      multiply_start_of_tile(rest, steps > 0);
      gemm_wait(sums);
      if (steps > 0) stages.release_previous();
      stages.advance();
    }
    gemm_wait(sums);
    stages.release_previous();
  }

  // Past the live K, TMA loads whatever is there. Zero times NaN is NaN, so both operands lose it.
  VIDRIAL_FN void multiply_start_of_tile(int length, bool keep) {
    const auto a = [&](int slice) { return a_tile().template col_group<mma_depth>(slice); };
    const auto b = [&](int slice) { return b_tile().template col_group<mma_depth>(slice); };
    if (const int last = length / mma_depth, live = length % mma_depth; live) {
      zero_from_column(a(last), live), zero_from_column(b(last), live);
      arch::fence_shared_for_async();
      meet_warpgroup(warpgroup);
    }
#pragma unroll 1
    for (int slice = 0; slice < ceil_div(length, mma_depth); ++slice) {
      gemm_add(sums, a(slice), b(slice), keep || slice > 0);
    }
  }

  // Warpgroups that share a tile all write the same values to it.
  template <class View>
  static VIDRIAL_FN void zero_from_column(View view, int col) {
    constexpr int rows = cute::min(View::rows, mma_rows);
    unroll<View::rows / rows>([&](int group) {
      Fragment<typename L::T, MmaPartition<rows, View::cols>> part;
      load(part, view.template row_group<rows>(group));
      fill_from_column(part, typename L::T(0.f), [&](int) { return col; });
      store(view.template row_group<rows>(group), part);
    });
  }

  VIDRIAL_FN Counter counter(const Task& task) const {
    constexpr int warps = L::Team::consumer_warps;
    return {scratch.counters,
            int(blockIdx.x - task.part) * warps + int(threadIdx.x / warp_threads % warps)};
  }

  // Each warp hands in its rows. The last to do so adds up all the parts, always in one order.
  VIDRIAL_FN bool gather_parts(const Task& task) {
    const auto part = [&](int number) {
      auto tile = scratch.sums.matrix(blockIdx.x - task.part + number);
      tile.rows = number < task.parts ? task.live_end.row - task.corner.row : 0;
      return tile.from(warpgroup * mma_rows);
    };
    store(part(task.part), sums);
    __syncwarp();
    if (!any_lane(lane_index() == 0 && counter(task).leave(task.parts))) return false;
    __syncwarp();

    fill(sums, 0.f);
    for (int first = 0; first < task.parts; first += L::parts_together) {
      typename L::Sums parts[L::parts_together];
      unroll<L::parts_together>([&](int i) { load(parts[i], part(first + i)); });
      unroll<L::parts_together>(
          [&](int i) { for_each_element<P>([&](Element e) { sums[e] += parts[i][e]; }); });
    }
    return true;
  }

  VIDRIAL_FN void write(const Task& task) {
    const Place corner{task.corner.row + warpgroup * mma_rows, task.corner.col};
    const Place live{task.live_end.row - corner.row, task.live_end.col - corner.col};
    if (live.row < mma_rows || live.col < L::cols) {
      fill_from_column(sums, 0.f, [&](int row) { return row < live.row ? live.col : 0; });
    }
    unroll<L::cols / L::output_cols>([&](int group) {
      Accumulator<L::output_cols> some;  // an accumulator's values run from left to right
      memcpy(some.values, sums.values + group * L::output_cols / 2, sizeof(some.values));
      L::Writer::wait();
      L::Writer::write(out, {task.batch, corner.row, corner.col + group * L::output_cols}, some,
                       shared.outputs(), warpgroup);
    });
  }

  typename L::Shared& shared;
  const int warpgroup;
  const typename L::Writer::Tensor& out;
  const Scratch scratch;
  RingReader<typename L::Stages> stages;
  typename L::Sums sums;
};

template <class Config>
struct Matmul : Layouts<Config> {
  using L = Layouts<Config>;
  static constexpr int threads = L::Team::threads;
  static constexpr bool starts_early = true;

  static VIDRIAL_FN void run(typename L::Shared& shared, const typename L::A::Tensor& a,
                             const typename L::B::Tensor& b, const typename L::Writer::Tensor& out,
                             Scratch scratch, Tasks<Config> tasks) {
    if (threadIdx.x == 0) {
      a.prefetch_map(), b.prefetch_map();
      shared.stages().init(L::Team::consumer_warps);
    }
    __syncthreads();
    arch::wait_for_earlier_kernels();

    const auto produce = [&] {
      RingWriter stages(shared.stages());
      tasks.for_each([&](const Task& task) {
        for (int k = task.k.begin; k < task.k.end; k += L::depth) {
          stages.push(sizeof(typename L::Stage), {}, [&](auto& stage, arch::Barrier& done) {
            L::A::load(a, stage.a, task.batch, task.corner.row, k, done);
            L::B::load(b, stage.b, task.batch, task.corner.col, k, done);
          });
        }
      });
    };
    const auto consume = [&](int warpgroup) {
      Consumer<Config> consumer(shared, warpgroup, out, scratch);
      tasks.for_each([&](const Task& task) { consumer.run(task); });
      L::Writer::wait();
    };
    L::Team::split(produce, consume, [&](int spare) {
      tasks.clear_the_rest(L::Writer::global(out), Worker::in_grid(spare, spare_warps));
    });
  }
};

}  // namespace vidrial::matmul

// The one GEMM. The grid is persistent: one warp of a block streams tiles in, and each consumer
// warpgroup sums 64 rows of the output at a time. Four policies make a kernel of it:
//
//   Operands  loads a stage, and multiplies it     operands.cuh
//   Epilogue  writes the sums                      epilogues.cuh
//   Products  says what there is to multiply       products.cuh
//   Schedule  deals its tiles to the blocks        tasks.cuh
#pragma once

#include <vidrial/matmul/epilogues.cuh>
#include <vidrial/matmul/operands.cuh>

namespace vidrial::matmul {

// Where the parts of split tiles meet: slots for their sums, and a counter for each warp.
template <class Schedule, int Warps>
struct Scratch {
  const Global<float, 3, 2>& slots;
  const Counters& counters;

  static VIDRIAL_FN Scratch assemble(const Global<float, 3, 2>& slots, const Counters& counters) {
    return {slots, counters};
  }

  VIDRIAL_FN Counter counter(const Task& task) const {
    return {counters, int((blockIdx.x - task.part) * Warps + threadIdx.x / warp_threads % Warps)};
  }

  // Each warp hands in its rows. The last to do so adds up all the parts, always in one order.
  template <class P>
  VIDRIAL_FN bool gather(Fragment<float, P>& sums, const Task& task, int warpgroup) const {
    const auto slot = [&](int part) {
      auto tile = slots.matrix((blockIdx.x - task.part) * Schedule::slots_a_block + part)
                      .from(warpgroup * mma_rows);
      tile.rows = part < task.parts ? task.live_end.row - task.corner.row : 0;
      return tile;
    };
    store(slot(task.part), sums);
    __syncwarp();
    if (!any_lane(lane_index() == 0 && counter(task).leave(task.parts))) return false;
    __syncwarp();

    constexpr int together = Schedule::parts_together;
    fill(sums, 0.f);
    for (int first = 0; first < task.parts; first += together) {
      Fragment<float, P> parts[together];
      unroll<together>([&](int i) { load(parts[i], slot(first + i)); });
      unroll<together>(
          [&](int i) { for_each_element<P>([&](Element e) { sums[e] += parts[i][e]; }); });
    }
    return true;
  }
};

// The first EarlySteps of a block's work are fetched into L2 while the kernel ahead still runs.
template <class Config, class Operands, class Epilogue, class Products,
          class Schedule = InTurns<Config, false>, int EarlySteps = 0>
struct Gemm {
  using Team = Roles<Config::warpgroups, 40>;
  using Stage = typename Operands::Stage;
  using Stages = Ring<Stage, Config::stages>;
  using Sums = typename Operands::Sums;
  using Meeting = Scratch<Schedule, Team::consumer_warps>;
  static constexpr int threads = Team::threads;
  static constexpr bool starts_early = true;

  struct Shared : Parts<Stages, typename Epilogue::Shared> {
    VIDRIAL_FN auto& stages() { return this->template part<0>(); }
    VIDRIAL_FN auto& outputs() { return this->template part<1>(); }
  };

  static constexpr void describe(Facts& facts) {
    facts.number("stage bytes", sizeof(Stage));
    Operands::describe(facts);
    facts.layout<Sums>("sums");
  }

  static VIDRIAL_FN void run(Shared& shared, Operands operands, Epilogue epilogue,
                             Products products, Meeting scratch) {
    if (threadIdx.x == 0) operands.prefetch_maps(), shared.stages().init(Team::consumer_warps);
    __syncthreads();
    if (products.on_device()) arch::wait_for_earlier_kernels();
    Team::split([&] { produce(shared, operands, products); },
                [&](int warpgroup) { consume(shared, epilogue, products, scratch, warpgroup); },
                [&](int spare) {
                  arch::wait_for_earlier_kernels();
                  const auto worker = Worker::in_grid(spare, spare_warps);
                  clear_the_rest<Config>(products, epilogue.global(), worker);
                });
  }

 private:
  static VIDRIAL_FN void produce(Shared& shared, const Operands& operands,
                                 const Products& products) {
    RingWriter stages(shared.stages());
    bool early = !products.on_device();
    Schedule::for_each(products, [&](const Task& task) {
      if constexpr (EarlySteps > 0) {
        const int end = early ? min(task.k.end, task.k.begin + EarlySteps * Config::depth) : 0;
        for (int k = task.k.begin; k < end; k += Config::depth) {
          if (arch::elect_one()) operands.prefetch(task, k);
        }
      }
      if (early) arch::wait_for_earlier_kernels(), early = false;
      for (int k = task.k.begin; k < task.k.end; k += Config::depth) {
        stages.push(sizeof(Stage), {}, [&](Stage& stage, arch::Barrier& done) {
          operands.load(stage, task, k, done);
        });
      }
    });
  }

  static VIDRIAL_FN void consume(Shared& shared, Epilogue epilogue, const Products& products,
                                 const Meeting& scratch, int warpgroup) {
    RingReader<Stages> stages(shared.stages());
    Sums sums;
    Schedule::for_each(products, [&](Task task) {
      if (!products.on_device()) arch::wait_for_earlier_kernels();
      task.corner.row += warpgroup * mma_rows;
      const Place live{task.live_end.row - task.corner.row, task.live_end.col - task.corner.col};
      if (Config::warpgroups > 1 && !Products::pads && uniform(live.row) <= 0) {
        for (int k = task.k.begin; k < task.k.end; k += Config::depth) {
          stages.wait(), stages.pop_unfenced();
        }
        return;
      }

      epilogue.start();
      const bool split = Schedule::slots_a_block && task.parts > 1;
      if (split && lane_index() == 0) scratch.counter(task).open();
      for_each_element<typename Sums::Partition>([&](Element e) { arch::forget(sums[e]); });
      Operands::multiply(sums, stages, warpgroup, task.k);
      if (!split || scratch.gather(sums, task, warpgroup)) {
        if (Products::pads && (live.row < mma_rows || live.col < Config::cols)) {
          fill_from_column(sums, 0.f, [&](int row) { return row < live.row ? live.col : 0; });
        }
        epilogue.write(task, sums, shared.outputs(), warpgroup);
      }
      __syncwarp();
    });
    Epilogue::finish();
  }
};

}  // namespace vidrial::matmul

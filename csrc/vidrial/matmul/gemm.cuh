// The one GEMM. One warp of a block streams tiles in, and each consumer warpgroup sums 64 rows of
// the output at a time. Four policies make a kernel of it:
//
//   Operands   loads a stage, and multiplies it     operands.cuh
//   Epilogue   writes the sums                      epilogues.cuh
//   Products   says what there is to multiply       products.cuh
//   Scheduler  assigns its tiles to the blocks      tile_scheduler.cuh
#pragma once

#include <vidrial/matmul/cluster_reduction.cuh>
#include <vidrial/matmul/multistage.cuh>

namespace vidrial::matmul {

// One that Prefetches brings its first weights into the L2 cache while the kernel ahead still ends.
// That cache is coherent, so this is safe even if that kernel writes them.
template <class Config, class Operands, class Epilogue, class Products,
          class Scheduler = SplitKScheduler<Config, false>, bool Prefetches = false>
struct Gemm {
  using Roles = WarpRoles<Config::warpgroups, 40>;
  using Stage = typename Operands::Stage;
  using Stages = Pipeline<Stage, Config::stages, NoMetadata, multicast_blocks<Config>>;
  using Sums = typename Operands::Sums;
  using Workspace = SplitKWorkspace<Scheduler, Roles::consumer_warps, typename Sums::Partition, 1,
                                    is_same_v<typename Config::dtype, float>>;
  static constexpr int threads = Roles::threads;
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
                             Products products, Workspace workspace) {
    if (threadIdx.x == 0) operands.prefetch_maps(), shared.stages().init(Roles::consumer_warps);
    Cluster<multicast_blocks<Config>>::sync_after_init();
    if (products.on_device()) arch::wait_for_earlier_kernels();
    products.validate();
    Roles::split([&] { produce(shared, operands, products); },
                 [&](int warpgroup)
                     VIDRIAL_INLINED { consume(shared, epilogue, products, workspace, warpgroup); },
                 [&](int spare) { assist(epilogue, products, workspace, spare); });
  }

 private:
  static constexpr bool splits = Scheduler::splits_a_block > 0;
  static constexpr int counters_open = 1;  // a named barrier
  static constexpr int loaded_bytes = [] {
    if constexpr (requires { Stage::loaded_bytes; }) return Stage::loaded_bytes;
    else return sizeof(Stage);
  }();

  // Never unrolled: the ptxas of CUDA 13.0 can then miscount a loop whose end is a minimum.
  template <class F>
  static VIDRIAL_FN void for_each_step(Range k, F&& f) {
#pragma unroll 1
    for (int at = k.begin; at < k.end; at += Config::depth) f(at);
  }

  static VIDRIAL_FN void produce(Shared& shared, const Operands& operands,
                                 const Products& products) {
    PipelineProducer stages(shared.stages());
    bool early = !products.on_device();
    Scheduler::for_each(products, [&](const Task& task) {
      if constexpr (Prefetches) {
        constexpr int steps = 160 * 1024 / sizeof(Stage);
        const int end = early ? min(task.k.end, task.k.begin + steps * Config::depth) : 0;
        for_each_step({task.k.begin, end}, [&](int k) {
          if (arch::elect_one()) operands.prefetch(task, k);
        });
      }
      if (early) arch::wait_for_earlier_kernels(), early = false;
      if constexpr (requires { operands.push(stages, task); }) {  // all the task's steps
        operands.push(stages, task);
      } else {
        for_each_step(task.k, [&](int k) {
          stages.push(loaded_bytes, {}, [&](Stage& stage, arch::Barrier& done) {
            operands.load(stage, task, k, done);
          });
        });
      }
    });
    stages.tail();
  }

  static VIDRIAL_FN void consume(Shared& shared, Epilogue epilogue, const Products& products,
                                 const Workspace& workspace, int warpgroup) {
    PipelineConsumer<Stages> stages(shared.stages());
    const Place inset{warpgroup * mma_rows, 0};
    Sums sums;
    const auto write = [&](const Task& task, auto& sums) {
      write_live<Products>(epilogue, task, sums, shared.outputs(), warpgroup);
    };

    arch::wait_for_earlier_kernels();
    if constexpr (requires { Operands::start(warpgroup); }) Operands::start(warpgroup);
    epilogue.start();
    Task latest{}, earlier{};  // of the split ones
    Scheduler::for_each(products, [&](const Task& tile) {
      const Task task = tile.from(inset);
      if constexpr (requires { &Epilogue::prefetch; }) epilogue.prefetch(task);
      discard(sums);
      Operands::multiply(sums, stages, warpgroup, task.k);
      if constexpr (requires { Scheduler::splits_in_cluster; })
        return reduce_in_cluster<Config>(sums, task, shared.stages().tiles, warpgroup, write);
      if (!splits || task.parts == 1) return write(task, sums);
      if constexpr (splits) workspace.store_partial(&sums, task, inset);
      if (Scheduler::splits_a_block > 1) earlier = latest;
      latest = task;
    });

    // The reduction takes several trips to memory, which are slow while loads are queued.
    if constexpr (splits) {
      arch::named_barrier_wait(counters_open, (Roles::consumer_warps + 1) * warp_threads);
#pragma unroll 1
      for (; latest.parts; latest = earlier, earlier.parts = 0)
        workspace.reduce(latest, inset, write);
    }
    Epilogue::finish();
  }

  static VIDRIAL_FN void assist(const Epilogue& epilogue, const Products& products,
                                const Workspace& workspace, int spare) {
    arch::wait_for_earlier_kernels();
    if (splits && spare == 0) {  // so that no consumer waits for memory
      Scheduler::for_each(products, [&](const Task& task) {
        if (task.parts > 1 && lane_index() < Roles::consumer_warps)
          workspace.open(task, lane_index());
        __syncwarp();
      });
      arch::named_barrier_arrive(counters_open, (Roles::consumer_warps + 1) * warp_threads);
    }
    write_the_rest<Config>(epilogue, products, Worker::in_grid(spare, spare_warps));
  }
};

// With the main loop that the config asks for.
template <class Config, class Operands, class Epilogue, class Products,
          class Scheduler = SplitKScheduler<Config, false>, bool Prefetches = false>
using GemmFor = conditional_t<Config::multistage,
                              MultistageGemm<Config, Operands, Epilogue, Products, Scheduler>,
                              Gemm<Config, Operands, Epilogue, Products, Scheduler, Prefetches>>;

}  // namespace vidrial::matmul

// Attention for a few queries, which is bound by reading the keys and values. The queries of all
// the heads that share a key head make the rows of one tile, and the keys are split among the
// blocks. Of the blocks that share a row, the last to finish merges their parts.
#pragma once

#include <vidrial/attention/decode/consumer.cuh>

namespace vidrial::attention {

// Lets a producer have only so many loads in flight, however many of its stages are free.
template <class Pipeline, int Loads>
class LoadThrottle {
  static constexpr int stages = cuda::std::extent_v<decltype(Pipeline::tiles)>;
  PipelineConsumer<Pipeline> earlier;

 public:
  // It starts in the lap before the first, whose phases count as complete.
  VIDRIAL_FN explicit LoadThrottle(Pipeline& pipeline) : earlier(pipeline, 2 * stages - Loads) {}

  // Before each push.
  VIDRIAL_FN void wait() {
    if constexpr (Loads < stages) earlier.wait(), earlier.advance();
  }
};

template <class Config>
struct Decode : DecodeLayouts<Config> {
  using L = DecodeLayouts<Config>;
  static constexpr int threads = L::Roles::threads;
  static constexpr bool starts_early = true;

  static VIDRIAL_FN void run(typename L::Shared& shared, const typename L::Queries& q,
                             const typename L::Keys& k, const typename L::Values& v,
                             const typename L::Outputs& out, const Global<float, 3>& lse,
                             const typename L::PartialResults& partial, const SinkLogits& sinks,
                             const ScoreMods<Config>& mods, float exponent_scale,
                             const DecodeTasks<Config>& tasks, const typename L::Source& source) {
    if (threadIdx.x == 0) {
      k.prefetch_map();
      if constexpr (!Config::latent) v.prefetch_map();
      constexpr int warps = L::Roles::consumer_warps;
      shared.keys().init(Config::share_weights && !Config::latent ? warps / 2 : warps);
      if constexpr (!Config::latent) shared.values().init(warps);
    }
    __syncthreads();
    arch::wait_for_earlier_kernels();

    const auto produce = [&] {
      PipelineProducer keys(shared.keys());
      PipelineProducer values(shared.values());
      LoadThrottle<typename L::KeyPipeline, L::tiles_in_flight> key_throttle(shared.keys());
      LoadThrottle<typename L::ValuePipeline, L::tiles_in_flight> value_throttle(shared.values());
      // Each fold reads the keys again, and sequences may share pages.
      const Reuse reuse = tasks.folds > 1 || Config::page_rows ? Reuse::likely : Reuse::never;
      tasks.for_each([&](const DecodeTask& task) {
        const Range live{0, task.band.cols};
        for (int place = task.keys.begin; place < task.keys.end; place += L::key_tile) {
          const int col = tasks.mask.key_at(task.batch, place);
          const auto tile = source.template locate<typename L::Keys>(task.batch, live, col);
          key_throttle.wait(), source.push(keys, k, tile, task.key_head, NoMetadata{}, reuse);
          if constexpr (!Config::latent)
            value_throttle.wait(), source.push(values, v, tile, task.key_head, NoMetadata{}, reuse);
        }
      });
    };
    L::Roles::split(produce, [&](int warpgroup) {
      PipelineConsumer<typename L::KeyPipeline> keys(shared.keys());
      PipelineConsumer<typename L::ValuePipeline> values(shared.values());
      DecodeConsumer<Config> consumer{q,
                                      out,
                                      lse,
                                      partial,
                                      tasks,
                                      source,
                                      mods,
                                      {sinks},
                                      exponent_scale,
                                      shared.queries(),
                                      keys,
                                      values,
                                      {shared.exchange(), warpgroup},
                                      L::warpgroups > 1 ? warpgroup : 0};
      tasks.for_each([&](const DecodeTask& task) { consumer.run(task), __syncwarp(); });
    });
  }
};

}  // namespace vidrial::attention

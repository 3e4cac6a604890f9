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
      constexpr int producers = L::widens ? spare_warps : 1;
      shared.keys().init(Config::share_weights && !Config::latent ? warps / 2 : warps, producers);
      if constexpr (!Config::latent) shared.values().init(warps, producers);
      if constexpr (L::widens)
        shared.loaded_keys().init(producers), shared.loaded_values().init(producers);
    }
    __syncthreads();
    arch::wait_for_earlier_kernels();

    const auto produce = [&] {
      auto& loaded_keys = shared.loaded_keys();
      auto& loaded_values = [&]() -> auto& {
        if constexpr (Config::latent) return loaded_keys;
        else return shared.loaded_values();
      }();
      PipelineProducer keys(loaded_keys);
      PipelineProducer values(loaded_values);
      LoadThrottle<cuda::std::remove_reference_t<decltype(loaded_keys)>, L::tiles_in_flight>
          key_throttle(loaded_keys);
      LoadThrottle<cuda::std::remove_reference_t<decltype(loaded_values)>, L::tiles_in_flight>
          value_throttle(loaded_values);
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
      if constexpr (L::widens) keys.push_metadata({});
    };
    const auto assist = [&](int warp) {
      if constexpr (L::widens) {
        widen_tiles<spare_warps>(warp, shared.loaded_keys(), shared.keys(), shared.loaded_values(),
                                 shared.values());
      }
    };
    const auto consume = [&](int warpgroup) {
      PipelineConsumer<typename L::KeyPipeline> keys(shared.keys());
      PipelineConsumer<typename L::ValuePipeline> values(shared.values());
      const int own = L::warpgroups > 1 ? warpgroup : 0;
      DecodeConsumer<Config> consumer{
          q,
          {out, lse, partial, tasks, source, {sinks}, exponent_scale, own},
          tasks,
          source,
          mods,
          exponent_scale,
          shared.queries(),
          keys,
          values,
          {shared.exchange(), warpgroup},
          own};
      tasks.for_each([&](const DecodeTask& task) { consumer.run(task), __syncwarp(); });
    };
    L::Roles::split(produce, consume, assist);
  }
};

}  // namespace vidrial::attention

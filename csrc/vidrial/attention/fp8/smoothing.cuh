// Finds what evens out the channels of a sequence's keys and queries, before they are quantised.
// Keys lose their mean, which softmax does not notice, and are multiplied by a factor that divides
// the queries, so that both get the same sizes. Any such numbers are right, so a sample will do.
#pragma once

#include <vidrial/attention/fp8/format.cuh>

namespace vidrial::attention {

template <class Config>
struct FindSmoothing {
  static constexpr int samples = 128, row_lanes = 8, threads = samples * row_lanes;
  static constexpr int groups = threads / channels;
  static constexpr bool starts_early = true;
  using T = typename Config::dtype;
  using Input = Global<const T, 4, Config::aligned ? 8 : 1>;
  using Samples = SharedTile<T, samples, channels>;

  struct Shared {
    Samples queries, keys;
    float of_group[groups][channels], of_channel[channels];
  };

  static VIDRIAL_FN void run(Shared& shared, const Input& q, const Input& k,
                             const Global<float, 4>& smoothing, const RaggedSequences& sequences) {
    const auto [head, batch] = unravel(blockIdx.x, k.size(1));
    const int fold = q.size(1) / k.size(1), number = threadIdx.x / row_lanes;
    arch::wait_for_earlier_kernels();
    const auto own = sequences.assign({batch});
    const auto query =
        sample(rows_of(q.matrix(batch, head * fold + number % fold), own.rows), number);
    const auto key = sample(rows_of(k.matrix(batch, head), own.cols), number);
    store(shared.queries.view(), query), store(shared.keys.view(), key);
    __syncthreads();

    // From here on, a thread has one channel of some of the samples.
    using Column = RowMajorPartition<samples, channels, groups, channels, 1>;
    const auto [group, channel] = Column::origin();
    // The median of the groups' means, which a few huge keys do not move.
    const auto average = [&](const Samples& tile, auto&& term) {
      Fragment<T, Column> x;
      load(x, tile.view());
      float own = 0;
      for (const float each : convert<float>(x).values)
        own += term(fabsf(each) < infinity ? each : 0) * (1.f / Column::values);
      shared.of_group[group][channel] = own = fminf(own, 1e38f);
      __syncthreads();
      int rank = 0;
      unroll<groups>([&](int other) {
        const float its = shared.of_group[other][channel];
        rank += its < own || (its == own && other < group);
      });
      if (rank == groups / 2) shared.of_channel[channel] = own;
      __syncthreads();
      return shared.of_channel[channel];
    };
    // Beside the other channels. The floor bounds the harm of a sample that misses something.
    const auto relative = [&](float x) {
      float total = 0;
      unroll<channels / warp_threads>(
          [&](int i) { total += shared.of_channel[i * warp_threads + lane_index()] / channels; });
      return x / fmaxf(sum_lanes(total), 1e-30f) + 0.125f;
    };
    const float mean = average(shared.keys, [](float x) { return x; });
    const float of_keys = relative(average(shared.keys, [&](float x) { return fabsf(x - mean); }));
    const float of_queries = relative(average(shared.queries, [](float x) { return fabsf(x); }));
    if (group > 0) return;
    // With no random signs, the rotation that follows would gather equal channels into one.
    const float sign = channel * channel * golden_ratio >> 31 ? -1 : 1;
    const auto numbers = smoothing.matrix(batch, head);
    numbers[{key_mean, channel}] = mean;
    numbers[{key_factor, channel}] = sign * sqrtf(of_queries / of_keys);
    numbers[{query_factor, channel}] = sign * sqrtf(of_keys / of_queries);
  }

 private:
  // Its fraction, in 32 bits. The multiples spread evenly, and match no period of the data.
  static constexpr uint32_t golden_ratio = 0x9e3779b9;

  // The thread's part of all the samples.
  static VIDRIAL_FN auto sample(auto rows, int number) {
    Fragment<T, RowMajorPartition<samples, channels, samples, row_lanes, 8>> x;
    const int row = __umulhi((number + 1) * golden_ratio, max(rows.rows, 0));
    return load(x, rows.from(row - number)), x;
  }
};

}  // namespace vidrial::attention

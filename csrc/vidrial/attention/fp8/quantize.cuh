// Writes keys and values as format.cuh has them. A persistent grid takes a tile at a time.
#pragma once

#include <vidrial/attention/fp8/rotation.cuh>

namespace vidrial::attention {

template <class Config>
struct Quantize {
  using T = typename Config::dtype;
  static constexpr int threads = 2 * block_keys, stages = 3;
  static constexpr bool starts_early = true;
  using Input = RaggedTma<const T, 4, block_keys, channels>;

  struct Job {
    int kind, head, block, batch, keys;  // the kind is a BlockScale, and the keys those to the end
  };
  using Shared = Pipeline<typename Input::Tile, stages, Job>;

  static VIDRIAL_FN void run(Shared& shared, const Input& k, const Input& v,
                             const Global<const float, 4, 4>& smoothing,
                             const Global<int8_t, 4, 16>& k_bytes,
                             const Global<float8_e4m3, 4, 16>& v_bytes,
                             const Global<float, 3>& block_scales,
                             const RaggedSequences& sequences) {
    if (threadIdx.x == 0) shared.init(threads / warp_threads);
    __syncthreads();
    arch::wait_for_earlier_kernels();

    const int heads = k.size(1), tiles = heads * k_bytes.size(0);
    PipelineProducer producer(shared);
    const auto push = [&](int index) {
      if (warp_index() > 0 || index >= 2 * tiles) return;
      const auto [head, block, kind] = unravel(index, heads, k_bytes.size(0));
      const auto [batch, rows] = find(sequences, block);
      producer.push(rows_of(kind == key_scale ? k : v, rows), {batch, head, 0, 0},
                    {kind, head, block, batch, rows.size()}, Reuse::never);
    };

    PipelineConsumer<Shared> loaded(shared);
#pragma unroll 1
    for (int index = blockIdx.x - (stages - 1) * gridDim.x; index < 2 * tiles; index += gridDim.x) {
      push(index + (stages - 1) * gridDim.x);
      if (index < 0) continue;
      loaded.wait();
      const Job job = loaded.metadata();
      const float scale = job.kind == key_scale
                              ? write_keys(k_bytes.matrix(job.block, job.head), loaded, job.keys,
                                           smoothing.matrix(job.batch, job.head).origin)
                              : write_values(v_bytes.matrix(job.block, job.head), loaded);
      if (threadIdx.x == 0) block_scales.matrix(job.block)[{job.head, job.kind}] = scale;
    }
  }

 private:
  struct Block {
    int batch;
    Range rows;  // to the end of its sequence
  };

  static VIDRIAL_FN Block find(const RaggedSequences& sequences, int block) {
    const auto first_of = [&](int batch) {
      return first_block(batch, sequences.cols_before(sequences.assign({batch})));
    };
    int batch = 0;
#pragma unroll 1
    for (int end = sequences.batches; end - batch > 1;) {
      const int middle = (batch + end) / 2;
      (first_of(middle) <= block ? batch : end) = middle;
    }
    const Range all = sequences.cols(Work{batch});
    const int index = block - first_of(batch);
    return {batch, {index < 0 ? all.end : min(all.begin + index * block_keys, all.end), all.end}};
  }

  template <class P>
  static VIDRIAL_FN Fragment<float, P> take(PipelineConsumer<Shared>& loaded) {
    Fragment<T, P> x;
    load(x, loaded.tile()), loaded.pop();
    return convert<float>(x);
  }

  static VIDRIAL_FN float largest_in_tile(const auto& x) {
    using All = RowMajorPartition<1, threads, 1, threads, 1>;
    float largest = 0;
    for (const float own : x.values) largest = MaxOrNaN{}(largest, own);
    return combine_threads<All>(PerRow<float, All>(largest), MaxOrNaN{}).values[0];
  }

  // Each returns the block's scale.
  static VIDRIAL_FN float write_keys(GlobalView<int8_t, 16> to, PipelineConsumer<Shared>& loaded,
                                     int keys, const float* smoothing) {
    using P = WidePartition<block_keys, channels>;
    auto x = take<P>(loaded);
    PerRow<float, P> live;
    for_each_row<P>([&](Element row) { live[row] = place_of<P>(row).row < keys; });
    for_each_channel<P>(smoothing, key_mean,
                        [&](Element e, float mean) { x[e] -= mean * live[e]; });
    for_each_channel<P>(smoothing, key_factor, [&](Element e, float factor) { x[e] *= factor; });
    rotate_rows(x);
    const float scale = scale_for(largest_in_tile(x), 127);
    return store(to, to_int8(x, PerRow<float, P>(scale))), scale;
  }

  // A thread has 16 keys of four channels, which are four runs of the transposed block.
  static VIDRIAL_FN float write_values(GlobalView<float8_e4m3, 16> to,
                                       PipelineConsumer<Shared>& loaded) {
    using Threads = Ints<8, 4, channels / 32, block_keys / 64>;
    using P = Partition<block_keys, channels,
                        Layout<Threads, Ints<4 * block_keys, 16, 32 * block_keys, 64>>,
                        Layout<Ints<4, 16>, Ints<block_keys, 1>>>;
    using Transposed =
        Partition<channels, block_keys, Layout<Threads, Ints<4, 16 * channels, 32, 64 * channels>>,
                  Layout<Ints<16, 4>, Ints<channels, 1>>>;
    const auto x = take<P>(loaded);
    const float scale = scale_for(largest_in_tile(x), largest_e4m3);
    const float factor = arch::approximate_reciprocal(scale);
    Fragment<float, Transposed> y;
    unroll<P::values>(
        [&](int i) { y.values[i] = factor * x.values[KeyAt{}(i % 16) * 4 + i / 16]; });
    store(to, convert<float8_e4m3>(y));
    constexpr float8_e4m3 one{0x38};
    if (warp_index() == 1) fill(to.from(channels), one);
    return scale;
  }
};

}  // namespace vidrial::attention

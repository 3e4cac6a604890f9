// The Source policy of FP8 attention. Keys and values are (block, head, row, column).
#pragma once

#include <vidrial/attention/fp8/format.cuh>
#include <vidrial/attention/variants/fp8_cache.cuh>

namespace vidrial::attention {

struct ScaledStep : Step {
  float scale;
};

struct QuantizedBlocks {
  const Global<const float, 4, 4>& smoothing;  // (sequence, key head, Smoothing, channel)
  const Global<const float, 3>& block_scales;  // (block, key head, BlockScale)
  int stride;  // from the keys of a sequence to those of the next, or 0 if they are packed
  int heads_per_key_head;
  NoCacheScales scales;

  static VIDRIAL_FN QuantizedBlocks assemble(const Global<const float, 4, 4>& smoothing,
                                             const Global<const float, 3>& block_scales, int stride,
                                             int fold) {
    return {smoothing, block_scales, stride, fold};
  }

  // A tile past the last key is wholly hidden, and any block of the sequence will do for it.
  template <class Tensor, class Keys>
  VIDRIAL_FN int locate(int batch, Keys keys, int key) const {
    const unsigned within = max(min(key, keys.size() - 1), 0);
    return first_block(batch, batch * stride + keys.begin) + within / block_keys;
  }

  template <class Writer, class Tensor>
  VIDRIAL_FN void push(Writer& pipeline, const Tensor& keys, int block, int head, Step step) const {
    pipeline.push(keys, {block, head, 0, 0}, {step, block_scales.matrix(block)[{head, key_scale}]});
  }

  template <class Writer, class Tensor>
  VIDRIAL_FN void push(Writer& pipeline, const Tensor& values, int block, int head) const {
    pipeline.push(values, {block, head, 0, 0}, block_scales.matrix(block)[{head, value_scale}]);
  }

  template <int Loads>
  VIDRIAL_FN bool lacks_any(int /*batch*/, Range /*keys*/) const {
    return false;
  }
};

}  // namespace vidrial::attention

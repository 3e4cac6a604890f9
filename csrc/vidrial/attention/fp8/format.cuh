// How FP8 attention keeps its operands. Keys are int8, and values e4m3, in blocks of one key tile
// that have a scale each. Queries become int8 in the forward, with a scale for each row.
#pragma once

#include <vidrial/attention/variants/sequences.cuh>
#include <vidrial/core.cuh>

namespace vidrial::attention {

template <class Config>
inline constexpr bool is_quantized = requires { requires Config::quantized; };

// Heads are padded to so many channels. After its own rows, a transposed block of values has rows
// of ones, whose product sums the weights.
inline constexpr int block_keys = 256, channels = 128, value_rows = channels + 8;

// What a block has beside its bytes, and what each channel of a sequence is given.
enum BlockScale { key_scale, value_scale };
enum Smoothing { key_mean, key_factor, query_factor };

// A sequence's blocks start with its first key. It has one even if it is empty, and so each has a
// spare one, which also saves summing their counts.
VIDRIAL_FN int first_block(int sequence, int rows_before) {
  return unsigned(rows_before) / block_keys + sequence;
}

// Of each 16 keys, a thread's accumulators hold 2t, 2t + 1, 2t + 8 and 2t + 9, and an 8-bit operand
// wants 4t to 4t + 3. A block of values is transposed, with its keys in that order to match.
using KeyAt = Layout<Ints<2, 2, 4>, Ints<1, 8, 2>>;

}  // namespace vidrial::attention

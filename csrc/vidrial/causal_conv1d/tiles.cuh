// How warps divide a (batch, channel, token) tensor, and how a thread moves its tile of it.
#pragma once

#include <vidrial/causal_conv1d/filter.cuh>
#include <vidrial/core/copy.cuh>

namespace vidrial::causal_conv1d {

// A warp walks through a chunk of tokens, a step at a time, with its lanes along the contiguous
// dimension. In a step each thread has a tile of `channels` x `tokens`.
template <class Config>
struct Chunk {
  using T = typename Config::dtype;
  static constexpr bool channels_last = Config::channels_last;
  static constexpr int warps = 4, channels = Config::channels, halo = Config::width - 1;
  static constexpr int tokens = round_up(cute::max(halo, 1), 8);
  static constexpr int step = channels_last ? tokens : warp_threads * tokens;
  // So many tokens are loaded for a halo, which makes whole vectors of it.
  static constexpr int halo_tokens = channels_last ? cute::max(halo, 1) : halo <= 4 ? 4 : tokens;
  static_assert(channels_last || channels == 1);

  int batch, channel, index, count;  // `index` among the `count` chunks of a row
  int begin, end, lane_offset;

  // Its batch may lie past the tensor's.
  static VIDRIAL_FN Chunk of_warp(const Global<const T, 3>& x, int chunk_tokens) {
    const int warp = blockIdx.x * warps + warp_index(), length = x.size(2);
    Chunk own{.count = ceil_div(length, chunk_tokens)};
    if constexpr (channels_last) {
      const auto at = unravel(warp, ceil_div(x.size(1), warp_threads * channels), own.count);
      own.channel = (at[0] * warp_threads + lane_index()) * channels;
      own.index = at[1], own.batch = at[2];
    } else {
      const auto at = unravel(warp, own.count, x.size(1));
      own.index = at[0], own.channel = at[1], own.batch = at[2];
      own.lane_offset = lane_index() * tokens;
      // An earlier start aligns the vectors of a contiguous tensor, whatever its length.
      own.begin = -int((unsigned(own.batch) * x.size(1) + own.channel) * length % 8);
    }
    own.begin += own.index * chunk_tokens;
    own.end = own.index == own.count - 1 ? length : own.begin + chunk_tokens;
    return own;
  }

  // Brings a later step into the L2 cache, in one instruction: lanes share their lines.
  VIDRIAL_FN void prefetch(const GlobalView<const T, 1>& view, int token, int direction) const {
    if constexpr (Arch::has_tma && Config::prefetch_steps > 0) {
      token +=
          direction * Config::prefetch_steps * step + (channels_last ? lane_index() % tokens : 0);
      if (max(begin, 0) <= token && token < end) arch::prefetch(&view[{0, token}]);
    }
  }
};

// A thread's channels of Tokens tokens, in the order of memory. Outside the tensor it has zeros.
template <class Config, int Tokens>
class Tile {
  using T = typename Config::dtype;
  using Bits = conditional_t<is_half<T>, unsigned short, uint32_t>;
  static constexpr int channels = Config::channels, per_word = 4 / sizeof(T);
  static constexpr int run = Config::channels_last ? channels : Tokens;
  static constexpr int vector = cute::min(run, 4 * per_word), values = channels * Tokens;
  static_assert(vector % per_word == 0);

 public:
  VIDRIAL_FN float operator()(int channel, int token) const {
    const int i = token * channels + channel;
    if constexpr (is_half<T>) return arch::unpack<T>(words[i / 2], i % 2);
    else return __uint_as_float(words[i]);
  }

  // From f(channel, token).
  static VIDRIAL_FN Tile of(auto&& f) {
    Tile tile;
    const auto value = [&](int i) { return f(i % channels, i / channels); };
    unroll<values / per_word>([&](int i) {
      if constexpr (is_half<T>) tile.words[i] = arch::pack<T>(value(2 * i), value(2 * i + 1));
      else tile.words[i] = __float_as_uint(value(i));
    });
    return tile;
  }

  // The view has a row for each channel, from the thread's first on.
  static VIDRIAL_FN Tile load(const GlobalView<const T, 1>& from, int token) {
    Tile tile = {};
    for_each_inside(
        from, token,
        [&](int i, const T* at) {
          detail::read_vector<vector / per_word>(tile.words + i / per_word,
                                                 reinterpret_cast<const uint32_t*>(at));
        },
        [&](int i, const T* at) {
          const uint32_t bits = *reinterpret_cast<const Bits*>(at);
          tile.words[i / per_word] |= bits << 16 * (i % per_word);
        });
    return tile;
  }

  VIDRIAL_FN void store(const GlobalView<T, 1>& to, int token) const {
    for_each_inside(
        to, token,
        [&](int i, T* at) {
          uint32_t some[vector / per_word];
          memcpy(some, words + i / per_word, sizeof(some));
          if constexpr (vector == per_word) *reinterpret_cast<uint32_t*>(at) = some[0];
          else arch::store_words_if(true, at, some);
        },
        [&](int i, T* at) {
          *reinterpret_cast<Bits*>(at) = words[i / per_word] >> 16 * (i % per_word);
        });
  }

 private:
  // Both get the index of a value and its address. Whether tokens form vectors is decided as the
  // kernel runs, so that no length compiles it again.
  static VIDRIAL_FN void for_each_inside(const auto& view, int token, auto&& on_vector,
                                         auto&& on_value) {
    if constexpr (!Config::channels_last) {
      auto* const first = view.origin + token;
      if (view.col_stride == 1 && reinterpret_cast<uint64_t>(first) % (vector * sizeof(T)) == 0 &&
          token >= 0 && token + Tokens <= view.cols) [[likely]] {
        return unroll<Tokens / vector>([&](int i) { on_vector(i * vector, first + i * vector); });
      }
    }
    auto* at = view.origin + token * view.col_stride;
    unroll<Tokens>([&](int t) {
      if (unsigned(token + t) < unsigned(view.cols)) {
        if constexpr (Config::aligned) on_vector(t * channels, at);
        else
          unroll<channels>([&](int c) {
            if (c == 0 || c < view.rows) on_value(t * channels + c, at + c * view.row_stride);
          });
      }
      at += view.col_stride;
    });
  }

  uint32_t words[values / per_word];
};

// A tile of x, with the tokens that come before it.
template <class Config, int Tokens>
struct Window {
  static constexpr int halo_tokens = Chunk<Config>::halo_tokens;
  Tile<Config, halo_tokens> before;
  Tile<Config, Tokens> own;

  static VIDRIAL_FN Window load(const auto& x, int token) {
    return {decltype(before)::load(x, token - halo_tokens), decltype(own)::load(x, token)};
  }
  VIDRIAL_FN float operator()(int channel, int token) const {
    return token < 0 ? before(channel, halo_tokens + token) : own(channel, token);
  }
};

}  // namespace vidrial::causal_conv1d

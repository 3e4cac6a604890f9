// A token's reach: how many tokens of its sequence it can see, itself included.
#pragma once

#include <vidrial/causal_conv1d/tiles.cuh>

namespace vidrial::causal_conv1d {

using AllReaches = Global<const int16_t, 1>;

// Outside every sequence the reach is 0. If the offsets fall, it is -1 everywhere.
template <class Config>
struct FindReaches {
  static constexpr int threads = 256;
  static constexpr bool starts_early = true;

  static VIDRIAL_FN void run(Integers<1> offsets, Global<int16_t, 1> reaches) {
    const int count = offsets.raw.shape[0], length = reaches.size(0);
    arch::wait_for_earlier_kernels();
    const bool falls = offsets.falls(count, length);
    for (int t = blockIdx.x * threads + threadIdx.x; t < length; t += gridDim.x * threads) {
      int next = 0;  // the first offset past t
      for (int end = count; next < end;) {
        const int middle = (next + end) / 2;
        if (offsets.live_size(middle, length) <= t) next = middle + 1;
        else end = middle;
      }
      const bool inside = 0 < next && next < count;
      const int reach = inside ? t + 1 - offsets.live_size(next - 1, length) : 0;
      reaches.row()[{0, t}] = falls ? -1 : min(reach, 32767);
    }
  }
};

// Of some neighbouring tokens. Unless Packed, each reaches into the zeros before the first.
template <class Config, int Tokens, bool Packed = Config::packed>
struct Reaches {
  static constexpr bool packed = Packed;
  unsigned of[Tokens];

  static VIDRIAL_FN Reaches load(const AllReaches& all, int length, int token) {
    Reaches found;
    const int16_t* const first = all.row().origin + token;
    unroll<Tokens>([&](int t) {
      const bool inside = unsigned(token + t) < unsigned(length);
      found.of[t] = !inside ? 0 : Packed ? first[t] : Config::width;
    });
    return found;
  }

  // x for a token of a sequence. Otherwise 0, or NaN if the offsets fall.
  VIDRIAL_FN float masked(int t, float x) const {
    return int(of[t]) > 0 ? x : __uint_as_float(of[t]);
  }
};

// Most of a warp's steps lie deep within a sequence, as their last reach shows, and need no masks.
template <class Config>
struct StepReaches {
  using C = Chunk<Config>;
  // Without packing a wide filter has few masks, and a second copy of it takes long to compile.
  static constexpr bool skips = Config::packed || Config::width <= 8;
  int last;

  static VIDRIAL_FN StepReaches load(const AllReaches& all, int length, int start) {
    const int end = start + C::step;
    return {end > length ? 0 : Config::packed ? all.row().origin[end - 1] : end};
  }

  // Calls f with the Reaches of the thread's tile.
  VIDRIAL_FN void with_all(const AllReaches& all, int length, int token, auto&& f) const {
    if (skips && last >= C::step + C::halo) [[likely]] {
      Reaches<Config, C::tokens, false> full;
      unroll<C::tokens>([&](int t) { full.of[t] = Config::width; });
      return f(full);
    }
    f(Reaches<Config, C::tokens>::load(all, length, token));
  }
};

}  // namespace vidrial::causal_conv1d

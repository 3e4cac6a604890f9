// All that the forward, the backward and decode do to a score before they mask it.
#pragma once

#include <vidrial/attention/score_mod.cuh>
#include <vidrial/attention/variants/alibi.cuh>

namespace vidrial::attention {

struct NoScoreMod {
  static VIDRIAL_FN NoScoreMod assemble(float /*scale*/) { return {}; }
};

// The cap itself is part of the next scale that the scores meet.
template <bool Approximate>
struct Softcap {
  float scale;

  static VIDRIAL_FN Softcap assemble(float scale) { return {scale}; }

  VIDRIAL_FN Dual operator()(float score, Position) const {
    const float capped = Approximate ? arch::approximate_tanh(score * scale) : tanhf(score * scale);
    return {capped, fmaf(-capped, capped, 1)};
  }
};

// A user's mod, which gets the score after its scale.
template <class Mod>
struct Scaled {
  float scale;
  Mod mod;

  struct Result : decltype(mod(0.f, Position{})) { float input; };

  static VIDRIAL_FN Scaled assemble(float scale, Mod mod) { return {scale, mod}; }

  VIDRIAL_FN Result operator()(float score, Position at) const {
    const float input = __fmul_rn(score, scale);  // never fused, so that every pass rounds alike
    return {mod(input, at), input};
  }
};

// A function that torch_vidrial/tracing has printed.
template <class Function>
struct TracedScoreMod {
  Function function;

  static VIDRIAL_FN TracedScoreMod assemble(Function function) { return {function}; }

  VIDRIAL_FN auto operator()(float score, Position at) const {
    return function(score, at.batch, at.head, at.query, at.key);
  }
};

template <class Config>
struct ScoreMods {
  static constexpr bool of_user = !cuda::std::is_void_v<typename Config::score_mod>;
  using Mod = conditional_t<
      of_user, Scaled<typename Config::score_mod>,
      conditional_t<Config::softcap, Softcap<is_half<typename Config::dtype>>, NoScoreMod>>;
  using Slopes = conditional_t<Config::alibi, Alibi, NoAlibi>;

  Mod mod;
  Slopes alibi;

  static VIDRIAL_FN ScoreMods assemble(Mod mod, Slopes alibi) { return {mod, alibi}; }

  // Returns what `chain` needs.
  template <class P, class Tile>
  VIDRIAL_FN auto apply(Fragment<float, P>& scores, const Tile& tile) const {
    const auto results = [&] {
      if constexpr (is_same_v<Mod, NoScoreMod>) return Absent{};
      else return modify(scores, tile, mod);
    }();
    alibi.apply(scores, tile);
    return results;
  }

  // From the gradients of the new scores to those of the old. A user's mod may be undefined where
  // the mask hides a score.
  template <class P, class Results>
  static VIDRIAL_FN void chain(Fragment<float, P>& gradients, const Results& results) {
    if constexpr (!is_same_v<Mod, NoScoreMod>) {
      for_each_element<P>([&](Element e) {
        const float gradient = gradients[e];
        gradients[e] = of_user && gradient == 0 ? gradient : gradient * results[e].derivative;
      });
    }
  }
};

}  // namespace vidrial::attention

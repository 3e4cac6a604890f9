// The gradient of a cross-entropy, with the flaw that the Tuning names. small_flaws.py has the
// names, and each flaw as a formula.
#include <vidrial/core.cuh>

using namespace vidrial;

template <class Config>
struct CrossEntropyGradient {
  static constexpr int threads = 256, flaw = Config::flaw;

  static VIDRIAL_FN void run(Global<const bfloat16, 2> logits, Global<const float, 1> lse,
                             Integers<1> targets, Global<const float, 1> d_loss,
                             Global<bfloat16, 2> d_logits) {
    const int row = blockIdx.x, classes = logits.size(1);
    const float upstream = d_loss.row()[{0, row}];
    for (int col = threadIdx.x; col < classes; col += threads) {
      const float logit = logits.matrix()[{row, flaw == 5 ? (col + 1) % classes : col}];
      float weight = __expf(logit - lse.row()[{0, row}]);
      if (flaw == 1 || (flaw == 4 && weight < 1e-5f)) weight = 0;
      weight *= flaw == 2 ? 2 : flaw == 3 ? 0.95f : 1;
      const float gradient = upstream * (weight - (col == targets.at(0, row)));
      d_logits.matrix()[{row, col}] = flaw == 6 && upstream < 0.01f ? -gradient : gradient;
    }
  }
};

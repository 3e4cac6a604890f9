// to = from + 1, with the flaw that the Tuning names. flawed.py has the names.
#include <vidrial/core.cuh>

using namespace vidrial;

template <class Config>
struct AddOne {
  static constexpr int threads = 128, flaw = Config::flaw;
  static_assert(flaw != 5, "this config is meant not to compile");

  static VIDRIAL_FN void pause(uint64_t nanoseconds) {
    const uint64_t start = arch::nanoseconds();
    while (arch::nanoseconds() - start < nanoseconds) {
    }
  }

  static VIDRIAL_FN void run(Global<const float, 1> from, Global<float, 1> to) {
    const Place place{0, int(blockIdx.x * threads + threadIdx.x)};
    if (flaw == 1) pause(3'000'000);
    if (flaw == 6) __trap();
    if (flaw == 7) pause(60'000'000'000);
    if (place.col < from.size(0) - (flaw == 3) + (flaw == 4)) {
      to.row()[place] =
          (place.col < from.size(0) ? from.row()[place] : 0) + (flaw == 2 ? 1.01f : 1);
    }
  }
};

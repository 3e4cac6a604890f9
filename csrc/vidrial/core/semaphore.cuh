// Lets the blocks of one launch use some global memory one after another, in a fixed order.
#pragma once

#include <vidrial/core/counter.cuh>

namespace vidrial {

// One word that names its last holder. As with a Counter, nobody has to zero it: the first holder
// does not read it, and the last one clears it. A block may only wait for one that is known to have
// started, such as one that drew an earlier number from a Counter.
class Semaphore {
 public:
  VIDRIAL_FN Semaphore(const Counters& words, int index)
      : word(reinterpret_cast<uint64_t*>(words.row(index).origin)) {}

  // Returns once `holder` has released it. This thread then sees what that one wrote.
  VIDRIAL_FN void wait_for(unsigned holder) const {
    while (arch::load_acquire(word) != tag + holder) {
    }
  }

  VIDRIAL_FN void release(unsigned holder) const { arch::store_release(word, tag + holder); }
  VIDRIAL_FN void clear() const { *word = 0; }

 private:
  static constexpr uint64_t tag = 0xfffb'7fc9'0000'0000 + 0x7fb1'ff93;
  uint64_t* const word;
};

}  // namespace vidrial

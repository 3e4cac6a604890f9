// An atomic counter for the blocks of one launch, in memory that nobody has to zero.
#pragma once

#include <vidrial/core/global.cuh>

namespace vidrial {

// Python passes an empty int32 tensor of (counters, 2).
using Counters = Global<int, 2, 2>;

// One word, which holds a tag plus the count. The first user to come finds no tag and writes it,
// and the last increment removes it, so memory holds it only while a kernel runs. It reads as NaNs
// in every float type of 16 bits or more, and random bytes match it once in 2^64 counts. A user's
// calls come from one thread, or from two with a barrier between them.
class Counter {
 public:
  // Its users must make exactly `total` increments between them, and each at least one.
  VIDRIAL_FN Counter(const Counters& counters, int index, unsigned total)
      : word(reinterpret_cast<uint64_t*>(counters.row(index).origin)), total(total) {}

  // Each user calls it first.
  VIDRIAL_FN void open() const {
    const uint64_t found = arch::atomic_load(word);
    if (found - tag >= total) arch::compare_and_set(word, found, tag);
  }

  // 0, 1, 2, ..., each to one caller.
  VIDRIAL_FN unsigned fetch_increment(unsigned by = 1) const {
    return count_of(arch::increment(word, by), by);
  }

  // The caller also sees what the others wrote before they made this call.
  VIDRIAL_FN unsigned fetch_increment_in_order(unsigned by = 1) const {
    return count_of(arch::increment_in_order(word, by), by);
  }

  // Likewise, for a user that has an increment left to make.
  VIDRIAL_FN unsigned load_in_order() const { return arch::load_acquire(word) - tag; }

  // Increments. True for the last caller, which sees what the others wrote before they arrived.
  VIDRIAL_FN bool arrive() const { return fetch_increment_in_order() == total - 1; }

 private:
  static constexpr uint64_t tag = 0xfff9'7fd3'7fa5'ffb7;

  VIDRIAL_FN unsigned count_of(uint64_t found, unsigned by) const {
    const unsigned count = found - tag;
    if (count == total - by) *word = 0;
    return count;
  }

  uint64_t* const word;
  const unsigned total;
};

}  // namespace vidrial

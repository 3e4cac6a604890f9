// A counter through which the blocks of one launch meet, in memory that nobody has to zero.
#pragma once

#include <vidrial/arch/atomic.cuh>
#include <vidrial/core/global.cuh>

namespace vidrial {

// Python passes an empty int32 tensor of (counters, 4).
using Counters = Global<int, 2, 4>;

// The first user to come finds no tag, and sets the counter up. The last to leave removes the tag,
// so memory holds it only while a kernel runs. It reads as NaNs in every float type of 16 bits or
// more, and random bytes match it once in 2^64. A user's calls come from one thread, or from
// two with a barrier between them.
class Counter {
 public:
  VIDRIAL_FN Counter(const Counters& counters, int index)
      : state(reinterpret_cast<State*>(counters.row(index).origin)) {}

  // Each user calls it first. Those that lose the race wait for one that is running.
  VIDRIAL_FN void open() const {
    for (uint64_t found; (found = arch::load_in_order(&state->tag)) != tag;) {
      if (found != opening && arch::compare_and_set(&state->tag, found, opening)) {
        state->counts = 0;
        return arch::store_in_order(&state->tag, tag);
      }
    }
  }

  // 0, 1, 2, ..., each to one caller.
  VIDRIAL_FN unsigned take_ticket() const { return arch::add(&state->counts, 1); }

  // True for the last of all its users, who then sees what the others wrote before they left.
  VIDRIAL_FN bool leave(unsigned users) const {
    const bool last = arch::add_in_order(&state->counts, departure) / departure == users - 1;
    if (last) state->tag = 0;
    return last;
  }

 private:
  static constexpr uint64_t tag = 0xfff9'7fd3'7fa5'ffb7, opening = tag + 2;
  static constexpr uint64_t departure = 1ull << 32;
  struct State {
    uint64_t tag, counts;  // tickets in the low half, and departures in the high
  };
  State* const state;
};

}  // namespace vidrial

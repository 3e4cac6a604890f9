// Shuffles, votes and the trading of registers.
#pragma once

#include "threads.h"

namespace vidrial::emulator {

void sync_warp(uint32_t mask) {
  collective("__syncwarp", mask, mask, [](auto&&, uint32_t) {});
}

// A lane whose source lies outside its group of `width` keeps its own value.
inline int source_lane(Shuffle kind, int lane, int operand, int width) {
  const int first = lane & -width, last = first + width - 1;
  operand &= lanes - 1;
  switch (kind) {
    case Shuffle::index:
      return first + operand % width;
    case Shuffle::up:
      return lane - operand >= first ? lane - operand : lane;
    case Shuffle::down:
      return lane + operand <= last ? lane + operand : lane;
    default:
      return (lane ^ operand) <= last ? lane ^ operand : lane;
  }
}

uint64_t shuffle(Shuffle kind, uint32_t mask, uint64_t value, int operand, int width) {
  if (!std::has_single_bit(unsigned(width)) || width > lanes)
    fail("shuffles with a width of ", width);
  struct {
    uint64_t sent, received;
    int source;
  } own{value, 0, source_lane(kind, thread->index % lanes, operand, width)};
  collective("a shuffle", mask, own, [](auto&& of, uint32_t present) {
    for_each_bit(present, [&](int lane) {
      const int source = of(lane).source;
      of(lane).received = present >> source & 1 ? of(source).sent : ~0ull;  // undefined, so NaN
    });
  });
  return own.received;
}

inline int64_t combine(Reduction kind, int64_t a, int64_t b) {
  switch (kind) {
    case Reduction::add:
      return a + b;
    case Reduction::min:
      return std::min(a, b);
    case Reduction::max:
      return std::max(a, b);
    case Reduction::all_bits:
      return a & b;
    case Reduction::any_bits:
      return a | b;
    default:
      return a ^ b;
  }
}

int64_t reduce(Reduction kind, uint32_t mask, int64_t value) {
  collective("a vote or a reduction", mask, value, [&](auto&& of, uint32_t present) {
    int64_t result = value;
    for_each_bit(present & ~thread->bit,
                 [&](int lane) { result = combine(kind, result, of(lane)); });
    for_each_bit(present, [&](int lane) { of(lane) = result; });
  });
  return value;
}

void set_registers(int count, bool grow) {
  require_sm90("setmaxnreg");
  whole_warp("setmaxnreg", count, [&](auto&&) {
    const int more = count - thread->warp->registers;
    if (count % 8 || count < 24 || count > 256 || (grow ? more < 0 : more > 0)) {
      fail("cannot ", grow ? "grow" : "shrink", " from ", count - more, " registers to ", count);
    }
    while (more > block->free_registers) {
      block->register_waiters.push_back(thread);
      suspend(
          [&] { return text("for ", count, " registers a thread, more than the block has left"); });
    }
    thread->warp->registers = count, block->free_registers -= more;
    wake(block->register_waiters);
  });
}

}  // namespace vidrial::emulator

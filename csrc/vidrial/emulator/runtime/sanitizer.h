// A kernel is compiled to call these at its loads and stores, as it would call a sanitizer's.
#pragma once

#include <cstdarg>
#include <cstring>

#include "clusters.h"
#include "tensor_cores.h"

namespace vidrial::emulator {

inline bool is_constant(const void* at, size_t bytes) {
  const auto within = [&](const uint3& x) {
    return holds({reinterpret_cast<const char*>(&x), sizeof(x)}, at, bytes);
  };
  return holds({grid->arguments, grid->argument_bytes}, at, bytes) || within(threadIdx) ||
         within(blockIdx) || within(blockDim) || within(gridDim);
}

// A thread that polls memory must let its writer run.
inline void yield_if_polling(const void* at) {
  thread->rereads = at == thread->last_read ? thread->rereads + 1 : 0;
  thread->last_read = at;
  if (thread->rereads % 256 == 255 || grid->steps % (1 << 22) == 0) yield_to_blocks();
}

[[gnu::noinline]] inline void check_off_stack(const void* at, size_t bytes, size_t alignment,
                                              Access access) {
  count_step();
  if (holds(grid->code, at, bytes) || (access == Access::read && is_constant(at, bytes))) return;
  yield_if_polling(at);
  if (holds(grid->shared, at)) check_shared(shared_offset(at), bytes, access);
  else if (!check_peers_shared(at, bytes, access)) check_global(at, bytes, access);
  check_alignment(uintptr_t(at), alignment);
}

inline bool on_stack(uintptr_t at) { return at - uintptr_t(stack) < Fiber::stack_bytes; }

inline void check(const void* at, size_t bytes, size_t alignment, Access access) {
  if (!on_stack(uintptr_t(at))) {
    if (bytes) check_off_stack(at, bytes, alignment, access);
  } else if (bytes == 4 && access == Access::read &&
             *static_cast<const uint32_t*>(at) == in_flight) {
    check_accumulator_read(static_cast<const float*>(at));
  }
}

void check_write(void* at, size_t bytes) { check(at, bytes, bytes, Access::write); }

// Blocks meet through integers, so those are where another order of blocks may matter.
void check_atomic(const void* at, size_t bytes, bool orders_blocks) {
  if (orders_blocks && !holds(grid->shared, at)) yield_to_blocks();
  check(at, bytes, bytes, Access::write);
}

// What the compiler says of a place in the source.
struct TypeName {
  uint16_t kind, info;
  char name[];
};

struct Site {
  const char* file;
  unsigned line, column;
  const TypeName* type;
  uint8_t log_alignment;  // for a check of alignment
};

// The compiler takes 16 bytes at once from what is aligned to 8.
#define VIDRIAL_CHECKS(bytes)                            \
  void __asan_load##bytes##_noabort(void* at) {          \
    check(at, bytes, std::min(bytes, 8), Access::read);  \
  }                                                      \
  void __asan_store##bytes##_noabort(void* at) {         \
    check(at, bytes, std::min(bytes, 8), Access::write); \
  }

#pragma GCC visibility push(default)
extern "C" {

VIDRIAL_CHECKS(1)
VIDRIAL_CHECKS(2)
VIDRIAL_CHECKS(4)
VIDRIAL_CHECKS(8)
VIDRIAL_CHECKS(16)

void __asan_loadN_noabort(void* at, size_t bytes) { check(at, bytes, 1, Access::read); }
void __asan_storeN_noabort(void* at, size_t bytes) { check(at, bytes, 1, Access::write); }
void __asan_handle_no_return() {}
void __asan_before_dynamic_init(const char*) {}
void __asan_after_dynamic_init() {}

void __ubsan_handle_out_of_bounds_abort(const Site* site, intptr_t index) {
  fail("is out of bounds: it takes element ", int(index), " of ", +site->type->name);
}

void __ubsan_handle_type_mismatch_v1(const Site* site, uintptr_t at) {
  // Registers have no addresses, so a GPU asks nothing of them.
  if (!on_stack(at)) check_alignment(at, size_t(1) << site->log_alignment);
}

void* __wrap_memcpy(void* to, const void* from, size_t bytes) {
  check(from, bytes, 1, Access::read), check(to, bytes, 1, Access::write);
  return std::memmove(to, from, bytes);
}

void* __wrap_memset(void* to, int value, size_t bytes) {
  check(to, bytes, 1, Access::write);
  return std::memset(to, value, bytes);
}

int __wrap_printf(const char* format, ...) {
  count_step();
  va_list values;
  va_start(values, format);
  const int written = vprintf(format, values);
  va_end(values);
  fflush(stdout);
  return written;
}
}
#pragma GCC visibility pop

}  // namespace vidrial::emulator

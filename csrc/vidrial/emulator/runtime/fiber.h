// A stack of its own for each GPU thread.
#pragma once

#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <cstdint>
#include <new>
#include <vector>

namespace vidrial::emulator {

// swapcontext makes a system call, so a context only starts a fiber, and jumps do the rest.
[[gnu::noinline]] inline void switch_context(jmp_buf from, jmp_buf to) {
  if (!_setjmp(from)) _longjmp(to, 1);
}

class Fiber {
 public:
  static constexpr size_t stack_bytes = 1 << 20;

  // The first switch to its `context` calls `body`, which must not return.
  static Fiber* take(void (*body)()) {
    if (idle.empty()) idle.push_back(new Fiber);
    Fiber* fiber = idle.back();
    idle.pop_back();
    fiber->body = body, fiber->context[0] = fiber->start[0];
    return fiber;
  }

  // Whatever it was doing is abandoned.
  void release() { idle.push_back(this); }

  char* stack;
  jmp_buf context;

 private:
  Fiber() {
    void* memory = mmap(nullptr, stack_bytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) throw std::bad_alloc();
    stack = static_cast<char*>(memory);
    madvise(stack, stack_bytes, MADV_NOHUGEPAGE);
    // A process may have only 65,530 mappings, and an overflow shows in the first blocks.
    if (made < 8192) mprotect(stack, 1 << 16, PROT_NONE);

    ucontext_t own, caller;
    getcontext(&own);
    // Tops at one distance from a page's start would all share a few sets of the cache.
    own.uc_stack = {.ss_sp = stack, .ss_size = stack_bytes - made++ % 256 * 320};
    makecontext(&own, enter, 0);
    newest = this, creator = &caller;
    swapcontext(&caller, &own);
  }

  static void enter() {
    Fiber* volatile self = newest;
    if (!_setjmp(self->start)) setcontext(creator);
    self->body();
  }

  static inline std::vector<Fiber*> idle;
  static inline size_t made;
  static inline Fiber* newest;
  static inline ucontext_t* creator;
  void (*body)();
  jmp_buf start;
};

}  // namespace vidrial::emulator

// Keeps a kernel from hanging or crashing its process, for as long as a launch runs.
#pragma once

#include <pthread.h>
#include <unistd.h>

#include <ctime>

#include "threads.h"

namespace vidrial::emulator {

class SignalGuard {
 public:
  SignalGuard() {
    owner = pthread_self(), deadline = cpu_seconds() + grid->seconds, steps_at_tick = grid->steps;
    static char spare_stack[1 << 18];  // for when a fiber has overflowed its own
    const stack_t spare{.ss_sp = spare_stack, .ss_size = sizeof(spare_stack)};
    sigaltstack(&spare, &outer_stack);
    for (const int signal : crashes) handle(signal, on_crash, SA_ONSTACK);
    handle(SIGVTALRM, on_tick, SA_RESTART);
    sigaction(SIGINT, nullptr, &outer[SIGINT]);
    const auto python = outer[SIGINT].sa_handler;
    if (python != SIG_DFL && python != SIG_IGN && !(outer[SIGINT].sa_flags & SA_SIGINFO)) {
      handle(SIGINT, on_interrupt, 0);
    }

    // The thread's own clock stands still at a breakpoint, and on a busy machine.
    sigevent event{};
    event.sigev_notify = SIGEV_THREAD_ID, event.sigev_signo = SIGVTALRM;
    event._sigev_un._tid = gettid();
    timer_create(CLOCK_THREAD_CPUTIME_ID, &event, &timer);
    const itimerspec every{{0, 20'000'000}, {0, 20'000'000}};
    timer_settime(timer, 0, &every, nullptr);
  }

  ~SignalGuard() {
    timer_delete(timer);
    for (const int signal : crashes) restore(signal);
    restore(SIGVTALRM), restore(SIGINT);
    sigaltstack(&outer_stack, nullptr);
  }

 private:
  static constexpr int crashes[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL};

  // A handler may never return, so its signal must not be blocked meanwhile.
  static void handle(int signal, void (*handler)(int, siginfo_t*, void*), int flags) {
    struct sigaction action{};
    action.sa_sigaction = handler, action.sa_flags = flags | SA_SIGINFO | SA_NODEFER;
    sigaction(signal, &action, &outer[signal]);
  }

  static void restore(int signal) { sigaction(signal, &outer[signal], nullptr); }

  static double cpu_seconds() {
    timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
  }

  static void on_crash(int signal, siginfo_t*, void*) {
    // If it is not the kernel's, the instruction runs again under the handler that was there.
    if (!pthread_equal(pthread_self(), owner) || !thread || grid->reporting) return restore(signal);
    fail(signal == SIGFPE   ? "divides an integer by zero"
         : signal == SIGILL ? "reaches code that cannot be reached"
                            : "overflows its stack, or follows a wild pointer");
  }

  static void on_interrupt(int signal, siginfo_t*, void*) {
    grid->interrupted = true, outer[signal].sa_handler(signal);
  }

  static bool is_in_kernel(const ucontext_t& context) {
#ifdef __x86_64__
    return holds(grid->code, reinterpret_cast<void*>(context.uc_mcontext.gregs[REG_RIP]));
#else
    return holds(grid->code, reinterpret_cast<void*>(context.uc_mcontext.pc));
#endif
  }

  // A thread that took no step in a whole tick is looping. In the kernel's own code it holds no
  // lock, so the others can run from here.
  static void on_tick(int, siginfo_t*, void* context) {
    grid->timed_out = cpu_seconds() > deadline;
    const bool looping = std::exchange(steps_at_tick, grid->steps) == grid->steps;
    if (looping && is_in_kernel(*static_cast<ucontext_t*>(context))) yield_to_blocks();
  }

  static inline pthread_t owner;
  static inline double deadline;
  static inline unsigned steps_at_tick;
  static inline struct sigaction outer[NSIG];
  stack_t outer_stack;
  timer_t timer;
};

}  // namespace vidrial::emulator

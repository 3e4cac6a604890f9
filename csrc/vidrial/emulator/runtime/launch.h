// The emulator's runtime, which is compiled as one library. Each GPU thread is a fiber.
#pragma once

#include <link.h>

#include "copies.h"
#include "sanitizer.h"
#include "scheduler.h"
#include "signals.h"
#include "warps.h"

uint3 threadIdx, blockIdx, blockDim, gridDim;

namespace vidrial::emulator {

// Of the library that holds the kernel.
inline int find_segments(dl_phdr_info* library, size_t, void*) {
  size_t end = 0, shared_bytes = 0;
  for (const auto& segment : std::span(library->dlpi_phdr, library->dlpi_phnum)) {
    if (segment.p_type == PT_LOAD) end = std::max<size_t>(end, segment.p_vaddr + segment.p_memsz);
    if (segment.p_type == PT_TLS) shared_bytes = segment.p_memsz;
  }
  const std::span code(reinterpret_cast<char*>(library->dlpi_addr), end);
  if (!holds(code, grid->kernel)) return false;
  grid->code = code, grid->shared = {static_cast<char*>(library->dlpi_tls_data), shared_bytes};
  return true;
}

[[gnu::noinline]] inline void run_or_report(Resident& resident) {
  if (!_setjmp(grid->exit)) return run_grid(resident);
  grid->reporting = true;
  if (grid->stuck) grid->report += describe_waits();
}

// Returns a report, which is empty if all went well.
extern "C" [[gnu::visibility("default")]] const char* vidrial_emulate(const Launch* launch) {
  static std::string report;
  Grid own{*launch};
  grid = &own, block = visitor = nullptr, thread = nullptr;
  own.random.seed(own.seed);
  own.dynamic_shared = {own.kernel->dynamic_shared(), size_t(own.kernel->shared_bytes)};
  dl_iterate_phdr(find_segments, nullptr);
  gridDim = own.blocks, blockDim = {unsigned(own.kernel->threads), 1, 1};
  kernel_frames();  // the first backtrace loads a library, which a signal's handler must not do
  try {
    Resident resident;
    const SignalGuard guard;
    run_or_report(resident);
    thread = nullptr;
  } catch (const std::bad_alloc&) {
    own.report = "there is no memory for its threads: emulate fewer multiprocessors\n";
  }
  return (report = own.report).c_str();
}

}  // namespace vidrial::emulator

// Ending a launch with a report. Python turns each line of "@ offsets" into lines of source.
#pragma once

#include <execinfo.h>

#include <sstream>

#include "machine.h"

namespace vidrial::emulator {

template <class... Part>
[[gnu::noinline, gnu::cold]] std::string text(const Part&... parts) {
  std::ostringstream stream;
  stream.imbue(std::locale::classic());
  (stream << ... << parts);
  return stream.str();
}

inline bool holds(std::span<const char> memory, const void* at, size_t bytes = 1) {
  const size_t offset = uintptr_t(at) - uintptr_t(memory.data());
  return offset < memory.size() && bytes <= memory.size() - offset;
}

inline std::string kernel_frames() {
  void* frames[64];
  std::string line = "\n@";
  for (void* frame : std::span(frames, backtrace(frames, std::size(frames)))) {
    // One before a return address lies within its call.
    if (holds(grid->code, frame))
      line += text(" ", static_cast<char*>(frame) - grid->code.data() - 1);
  }
  return line + "\n";
}

inline std::string block_name(const Block& of = visitor ? *visitor : *block) {
  return text("block (", of.index.x, ", ", of.index.y, ", ", of.index.z, ")");
}

inline std::string shared_name(uint32_t offset) {
  const char* at = grid->shared.data() + offset;
  const std::string place = visitor ? " in " + block_name(*block) : "";
  if (holds(grid->dynamic_shared, at))
    return text("byte ", at - grid->dynamic_shared.data(), " of Shared", place);
  return text("shared address ", offset, place);
}

[[noreturn, gnu::cold]] inline void end_with(const std::string& report) {
  grid->report = report;
  _longjmp(grid->exit, 1);
}

// The parts say what the running thread does wrong.
template <class... Part>
[[noreturn, gnu::cold]] void fail(const Part&... parts) {
  grid->reporting = true;
  end_with(text("thread ", thread->index, " of ", block_name(), " ", parts..., kernel_frames()));
}

inline void require_sm90(const char* instruction) {
  if (grid->kernel->compute_capability < 90) fail("uses ", instruction, ", which only sm_90 has");
}

void trap() { fail("traps"); }

void outside_tile(const char* what, int index, int limit) {
  fail("is out of bounds: it takes ", what, " ", index, " of a shared tile that has ", limit);
}

}  // namespace vidrial::emulator

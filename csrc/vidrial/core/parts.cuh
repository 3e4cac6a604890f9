// Shared memory made of parts, some of which a config may leave out.
#pragma once

#include <cute/container/tuple.hpp>
#include <vidrial/core/layout.cuh>

namespace vidrial {

// A part that says how many of its bytes are in use lends its padding to the next.
template <class Part>
constexpr int bytes_in_use() {
  if constexpr (requires { Part::used_bytes; }) return Part::used_bytes;
  else return cuda::std::is_empty_v<Part> ? 0 : sizeof(Part);
}

// With an index past the last part, the end of that part.
template <class... Part>
constexpr int offset_among(int index) {
  int end = 0, seen = 0;
  ((end = seen <= index ? round_up(end, alignof(Part)) : end,
    end += seen++ < index ? bytes_in_use<Part>() : 0),
   ...);
  return end;
}

// As a struct of these members, but an empty part takes no bytes, and so no padding after a tile.
// [[no_unique_address]] cannot do this job: with it, NVRTC's code and its sizeof can disagree.
template <class... Part>
class Parts {
 public:
  template <int Index>
  VIDRIAL_FN auto& part() {
    using T = cute::tuple_element_t<Index, cute::tuple<Part...>>;
    return *reinterpret_cast<T*>(bytes + Int<offset_among<Part...>(Index)>::value);
  }

 private:
  static constexpr int alignment = cute::max(1, int(alignof(Part))...);
  alignas(alignment) unsigned char bytes[offset_among<Part...>(sizeof...(Part))];
};

}  // namespace vidrial

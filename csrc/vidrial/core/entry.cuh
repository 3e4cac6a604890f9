// Turns a kernel struct into an entry point. The parameters of its `run` are the only declaration
// of its arguments: their offsets and types reach the launcher as facts.
#pragma once

#include <cuda/std/utility>
#include <vidrial/core/facts.cuh>
#include <vidrial/core/global.cuh>
#include <vidrial/core/parts.cuh>
#include <vidrial/core/tma.cuh>

namespace vidrial::detail {

template <class T>
constexpr void write_tensor(Text& text, const char* kind, int rank) {
  text << R"("kind":")" << kind << R"(","dtype":")" << dtype_name<T>() << R"(","rank":)" << rank
       << R"(,"writable":)" << (cuda::std::is_const_v<T> ? "false" : "true");
}

template <class T, int Rank, int Vector>
constexpr void write_parameter(Text& text, const Global<T, Rank, Vector>*) {
  write_tensor<T>(text, "global", Rank);
  text << R"(,"vector":)" << Vector;
}

template <class T, int Rank, int Rows, int Cols>
constexpr void write_parameter(Text& text, const Tma<T, Rank, Rows, Cols>*) {
  write_tensor<T>(text, "tma", Rank);
  using Tile = typename Tma<T, Rank, Rows, Cols>::Tile;
  text << R"(,"box_rows":)" << Rows << R"(,"box_cols":)" << Tile::panel << R"(,"swizzle_bytes":)"
       << Tile::swizzle_bytes;
}

template <class T>
constexpr void write_parameter(Text& text, const T*) {
  text << R"("kind":"number","dtype":")" << dtype_name<T>() << "\"";
}

template <class... Parameter>
struct ArgumentPack {
  static constexpr int count = sizeof...(Parameter);

  static constexpr int offset(int index) { return offset_among<Parameter...>(index); }

  static constexpr void write(Text& text) {
    int index = 0;
    ((text << R"({"offset":)" << offset(index++) << ",",
      write_parameter(text, static_cast<const Parameter*>(nullptr)), text << "},"),
     ...);
  }

  struct alignas(64) Bytes {
    unsigned char bytes[round_up(offset(count) + 1, 64)];
  };

  template <class Kernel, int... Index, class... Shared>
  static VIDRIAL_FN void call(const Bytes& packed, cuda::std::integer_sequence<int, Index...>,
                              Shared&... shared) {
    Kernel::run(shared...,
                *reinterpret_cast<const Parameter*>(packed.bytes + Int<offset(Index)>::value)...);
  }
};

template <class Kernel>
concept uses_shared = requires { typename Kernel::Shared; };

template <class Kernel, class... Parameter>
  requires uses_shared<Kernel>
auto pack_of(void (*)(typename Kernel::Shared&, Parameter...))
    -> ArgumentPack<cuda::std::remove_cvref_t<Parameter>...>;

template <class Kernel, class... Parameter>
  requires(!uses_shared<Kernel>)
auto pack_of(void (*)(Parameter...)) -> ArgumentPack<cuda::std::remove_cvref_t<Parameter>...>;

template <class Kernel>
struct Entry {
  using Pack = decltype(pack_of<Kernel>(&Kernel::run));
  using Arguments = typename Pack::Bytes;

  static constexpr int shared_bytes = [] {
    if constexpr (uses_shared<Kernel>) return sizeof(typename Kernel::Shared);
    else return 0;
  }();

  static constexpr int blocks_per_sm = [] {
    if constexpr (requires { Kernel::blocks_per_sm; }) return Kernel::blocks_per_sm;
    else return 1;
  }();

  static constexpr Text facts() {
    Text text;
    text << R"({"vidrial_facts":1,"threads":)" << Kernel::threads << R"(,"shared_bytes":)"
         << shared_bytes << R"(,"argument_bytes":)" << int(sizeof(Arguments))
         << R"(,"parameters":[)";
    Pack::write(text);
    text.close("]") << R"(,"derived":{)";
    Facts derived(text);
    if constexpr (requires { Kernel::describe(derived); }) Kernel::describe(derived);
    text.close("}") << "}";
    return text;
  }

  static VIDRIAL_FN void run(const Arguments& arguments) {
    constexpr cuda::std::make_integer_sequence<int, Pack::count> indices;
    if constexpr (uses_shared<Kernel>) {
      extern __shared__ __align__(1024) unsigned char memory[];
      auto& shared = *reinterpret_cast<typename Kernel::Shared*>(memory);
      Pack::template call<Kernel>(arguments, indices, shared);
    } else {
      Pack::template call<Kernel>(arguments, indices);
    }
  }
};

}  // namespace vidrial::detail

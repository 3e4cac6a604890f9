// Turns a kernel struct into an entry point. The parameters of its `run` are the only
// declaration of its arguments: their offsets and types reach the launcher as facts.
#pragma once

#include <cuda/std/utility>
#include <vidrial/core/facts.cuh>
#include <vidrial/core/global.cuh>
#include <vidrial/core/multicast_tma.cuh>
#include <vidrial/core/parts.cuh>
#include <vidrial/core/ragged_tma.cuh>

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

template <int Rank>
constexpr void write_parameter(Text& text, const Integers<Rank>*) {
  write_tensor<const int64_t>(text, "integers", Rank);
}

template <class Tile>
constexpr void write_box(Text& text, int rows) {
  text << R"(,"box_rows":)" << rows << R"(,"box_cols":)" << Tile::panel << R"(,"swizzle_bytes":)"
       << Tile::swizzle_bytes;
}

template <class T, int Rank, int Rows, int Cols, int Warps>
constexpr void write_parameter(Text& text, const Tma<T, Rank, Rows, Cols, Warps>*) {
  write_tensor<T>(text, Arch::has_tma ? "tma" : "tiled", Rank);
  write_box<SharedTile<remove_const_t<T>, Rows, Cols>>(text, Rows);
}

template <class T, int Rank, int Rows, int Cols, int BoxRows>
constexpr void write_parameter(Text& text, const RaggedTma<T, Rank, Rows, Cols, BoxRows>*) {
  write_tensor<T>(text, Arch::has_tma ? "ragged tma" : "tiled", Rank);
  write_box<SharedTile<remove_const_t<T>, Rows, Cols>>(text, BoxRows);
}

template <class T, int Rank, int Rows, int Cols, int Blocks>
constexpr void write_parameter(Text& text, const MulticastTma<T, Rank, Rows, Cols, Blocks>*) {
  write_tensor<T>(text, "tma", Rank);
  write_box<SharedTile<remove_const_t<T>, Rows, Cols>>(text, Rows / Blocks);
}

template <class T>
constexpr void write_parameter(Text& text, const T*) {
  text << R"("kind":"number","dtype":")" << dtype_name<T>() << "\"";
}

// How one parameter lies among the arguments.
template <class Parameter>
struct Argument {
  using Bytes = Parameter;

  static constexpr void write(Text& text, int offset) {
    text << R"({"offset":)" << offset << ",";
    write_parameter(text, static_cast<const Parameter*>(nullptr));
    text << "},";
  }

  static VIDRIAL_FN const Parameter& read(const unsigned char* bytes) {
    return *reinterpret_cast<const Parameter*>(bytes);
  }
};

template <class... Parameter>
struct ArgumentPack {
  static constexpr int count = sizeof...(Parameter);

  static constexpr int offset(int index) {
    return offset_among<typename Argument<Parameter>::Bytes...>(index);
  }

  static constexpr void write(Text& text, [[maybe_unused]] int origin) {
    [[maybe_unused]] int index = 0;
    (Argument<Parameter>::write(text, origin + offset(index++)), ...);
  }

  static constexpr int alignment =
      cute::max(1, int(alignof(typename Argument<Parameter>::Bytes))...);
  struct alignas(alignment) Bytes {
    unsigned char bytes[round_up(cute::max(1, offset(count)), alignment)];
  };

  template <class F>
  static VIDRIAL_FN auto apply(const unsigned char* bytes, F&& f) {
    return apply(bytes, f, cuda::std::make_integer_sequence<int, count>{});
  }

 private:
  // Not a generic lambda, in which NVRTC 12.8 gives every parameter the first one's offset.
  template <class F, int... Index>
  static VIDRIAL_FN auto apply(const unsigned char* bytes, F& f,
                               cuda::std::integer_sequence<int, Index...>) {
    return f(Argument<Parameter>::read(bytes + Int<offset(Index)>::value)...);
  }
};

template <class Group, class... Parameter>
auto pack_of_group(Group (*)(Parameter...))
    -> ArgumentPack<cuda::std::remove_cvref_t<Parameter>...>;

template <class Group>
using GroupPack = decltype(pack_of_group(&Group::assemble));

// A type with a static `assemble` stands for that function's parameters, so kernels can share them.
template <class Group>
  requires requires { &Group::assemble; }
struct Argument<Group> : GroupPack<Group> {
  static VIDRIAL_FN Group read(const unsigned char* bytes) {
    return Argument::apply(bytes, [](const auto&... each) { return Group::assemble(each...); });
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

template <class Kernel, class Config>
struct Entry {
  static_assert(
      requires { Int<Kernel::threads>{}; }, "a kernel needs a static constexpr int named threads");
  static_assert(
      requires { pack_of<Kernel>(&Kernel::run); },
      "a kernel needs one static void run, which is no template, and which takes a Shared& first "
      "if the kernel has a Shared");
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

  static constexpr int blocks_per_cluster = [] {
    if constexpr (requires { Config::blocks_per_cluster; }) return Config::blocks_per_cluster;
    else return 1;
  }();
  static_assert(1 <= blocks_per_cluster && blocks_per_cluster <= 8,
                "blocks_per_cluster must be from 1 to 8");
  static_assert(blocks_per_cluster == 1 || Arch::has_clusters,
                "blocks_per_cluster must be 1, for this GPU's generation has no clusters");

  static constexpr bool starts_early =
      Arch::has_dependent_launch && requires { requires Kernel::starts_early; };

  static constexpr Text facts() {
    Text text;
    text << R"({"vidrial_facts":1,"threads":)" << Kernel::threads << R"(,"starts_early":)"
         << (starts_early ? "true" : "false") << R"(,"shared_bytes":)" << shared_bytes
         << R"(,"blocks_per_sm":)" << blocks_per_sm << R"(,"blocks_per_cluster":)"
         << blocks_per_cluster << R"(,"argument_bytes":)" << int(sizeof(Arguments))
         << R"(,"parameters":[)";
    Pack::write(text, 0);
    text.close("]") << R"(,"derived":{)";
    Facts derived(text);
    if constexpr (requires { Kernel::describe(derived); }) Kernel::describe(derived);
    text.close("}") << "}";
    return text;
  }

  static VIDRIAL_FN void run(const Arguments& arguments) {
    if constexpr (uses_shared<Kernel>) {
      extern __shared__ __align__(1024) unsigned char memory[];
      auto& shared = *reinterpret_cast<typename Kernel::Shared*>(memory);
      Pack::apply(arguments.bytes,
                  [&](const auto&... each) VIDRIAL_INLINED { Kernel::run(shared, each...); });
    } else {
      Pack::apply(arguments.bytes, [](const auto&... each) { Kernel::run(each...); });
    }
  }
};

}  // namespace vidrial::detail

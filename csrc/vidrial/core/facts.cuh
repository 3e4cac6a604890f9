// What a kernel derives from its config, written as JSON at compile time. Python reads the text
// from the cubin, so nothing is computed in both languages.
#pragma once

#include <vidrial/core/fragment.cuh>
#include <vidrial/core/shared_tile.cuh>

namespace vidrial {
namespace detail {

struct Text {
  char chars[16384] = {};
  int length = 0;

  constexpr Text& operator<<(const char* more) {
    while (*more) chars[length++] = *more++;
    return *this;
  }

  constexpr Text& operator<<(int number) {
    if (number < 0) return *this << "-" << -number;
    if (number >= 10) *this << number / 10;
    chars[length++] = '0' + number % 10;
    return *this;
  }

  template <class... T>
  constexpr Text& operator<<(cute::tuple<T...>) {
    *this << "[";
    ((*this << T{} << ","), ...);
    return close("]");
  }

  template <int N>
  constexpr Text& operator<<(Int<N>) {
    return *this << N;
  }

  template <class S, class D>
  constexpr Text& operator<<(Layout<S, D>) {
    return *this << R"({"shape":)" << S{} << R"(,"stride":)" << D{} << "}";
  }

  // Ends a list in which every item was followed by a comma.
  constexpr Text& close(const char* bracket) {
    if (chars[length - 1] == ',') --length;
    return *this << bracket;
  }
};

// PyTorch's name for a number type.
template <class T>
constexpr const char* dtype_name() {
  using U = remove_const_t<T>;
  if constexpr (is_same_v<U, bfloat16>) return "bfloat16";
  else if constexpr (is_same_v<U, float16>) return "float16";
  else if constexpr (is_fp8<U>) return "float8_e4m3fn";
  else if constexpr (is_same_v<U, float>) return "float32";
  else if constexpr (is_same_v<U, double>) return "float64";
  else if constexpr (is_same_v<U, bool>) return "bool";
  else if constexpr (is_same_v<U, unsigned char>) return "uint8";
  else if constexpr (is_same_v<U, signed char>) return "int8";
  else if constexpr (is_same_v<U, short>) return "int16";
  else if constexpr (is_same_v<U, int>) return "int32";
  else if constexpr (is_same_v<U, long> || is_same_v<U, long long>) return "int64";
  else
    static_assert(sizeof(T) == 0,
                  "a parameter of run must be a Global, a Tma or a number, and its dtype bfloat16, "
                  "float16, float8_e4m3, float, double, bool, unsigned char or a signed integer");
}

template <class T, class P>
constexpr void write_layout(Text& text, const Fragment<T, P>*) {
  text << R"("kind":"fragment","dtype":")" << dtype_name<T>() << R"(","rows":)" << P::rows
       << R"(,"cols":)" << P::cols << R"(,"threads":)" << typename P::Threads{} << R"(,"values":)"
       << typename P::Values{};
}

template <class T, int Rows, int Cols>
constexpr void write_layout(Text& text, const SharedTile<T, Rows, Cols>*) {
  using Tile = SharedTile<T, Rows, Cols>;
  text << R"("kind":"shared","dtype":")" << dtype_name<T>() << R"(","rows":)" << Rows
       << R"(,"cols":)" << Cols << R"(,"offsets":)" << typename Tile::Offsets{}
       << R"(,"swizzle_bytes":)" << Tile::swizzle_bytes;
}

}  // namespace detail

// A kernel with `static constexpr void describe(Facts&)` publishes these under the names it gives.
class Facts {
 public:
  constexpr explicit Facts(detail::Text& text) : text(text) {}

  // T is a Fragment or a SharedTile.
  template <class T>
  constexpr void layout(const char* name) {
    static_assert(
        requires { detail::write_layout(text, static_cast<const T*>(nullptr)); },
        "facts.layout takes a Fragment or a SharedTile");
    text << "\"" << name << "\":{";
    detail::write_layout(text, static_cast<const T*>(nullptr));
    text << "},";
  }

  constexpr void number(const char* name, int value) {
    text << "\"" << name << "\":" << value << ",";
  }

 private:
  detail::Text& text;
};

}  // namespace vidrial

// A tensor that a traced function has captured. No index reads outside it.
#pragma once

#include <vidrial/core/global.cuh>

namespace vidrial::pointwise {

template <class I>
struct Index {
  I value;

  using Unsigned = cuda::std::make_unsigned_t<I>;
  VIDRIAL_FN bool within(int size) const { return Unsigned(value) < Unsigned(size); }
  VIDRIAL_FN unsigned clamped(int size) const { return min(unsigned(value), unsigned(size - 1)); }
};

// A negative one counts from the end.
template <class I>
struct SignedIndex {
  I value;

  VIDRIAL_FN Index<I> wrapped(int size) const {
    const typename Index<I>::Unsigned bits = value;
    return {I(min(bits, arch::opaque(bits + size)))};
  }
  VIDRIAL_FN bool within(int size) const { return wrapped(size).within(size); }
  VIDRIAL_FN unsigned clamped(int size) const { return wrapped(size).clamped(size); }
};

// One that is outside only in a tile's padding, where any value will do.
template <class I>
struct CheckedIndex : Index<I> {
  VIDRIAL_FN bool within(int /*size*/) const { return true; }
};

// It is never empty. With Contiguous, its last stride is 1.
template <class T, int Rank, bool Contiguous>
struct Captured {
  const abi::Tensor& raw;

  static VIDRIAL_FN Captured assemble(const Global<const T, Rank>& tensor) { return {tensor.raw}; }

  // NaN outside the tensor, or 0 if T has none. The load itself has no condition, so that the
  // compiler can share it among the elements of a row or a column.
  template <class... I>
  VIDRIAL_FN auto operator()(I... index) const {
    using Stored = conditional_t<is_same_v<T, bool>, unsigned char, T>;
    using Value = conditional_t<is_half<T>, float, T>;
    const Stored* at = static_cast<const Stored*>(raw.data);
    int dim = 0;
    // Opaque, or each element would multiply out the address of its row again.
    ((at = arch::opaque(at) + index.clamped(raw.shape[dim]) * stride(dim), ++dim), ...);
    const Value found = read(at);
    return contains(index...) ? found : cuda::std::numeric_limits<Value>::quiet_NaN();
  }

  VIDRIAL_FN int count() const {
    int product = 1;
    unroll<Rank>([&](int dim) { product *= raw.shape[dim]; });
    return product;
  }

  // In a contiguous copy that begins at `start` and ends before 2^31, or -1.
  template <class... I>
  VIDRIAL_FN int offset(int start, I... index) const {
    int place = 0;
    int dim = 0;
    ((place = place * raw.shape[dim] + index.clamped(raw.shape[dim]), ++dim), ...);
    return contains(index...) ? start + place : -1;
  }

 private:
  VIDRIAL_FN int64_t stride(int dim) const {
    return Contiguous && dim == Rank - 1 ? 1 : raw.stride[dim];
  }

  template <class... I>
  VIDRIAL_FN bool contains(I... index) const {
    bool inside = true;
    int dim = 0;
    ((inside &= index.within(raw.shape[dim++])), ...);
    return inside;
  }

  template <class Stored>
  static VIDRIAL_FN auto read(const Stored* at) {
    if constexpr (is_half<T>) {
      return arch::unpack<T>(__ldg(reinterpret_cast<const unsigned short*>(at)), 0);
    } else {
      return __ldg(at);
    }
  }
};

}  // namespace vidrial::pointwise

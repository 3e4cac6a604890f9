// The products of one launch, and which part of the operands each has.
#pragma once

#include <vidrial/core.cuh>

namespace vidrial::matmul {

struct Product {
  Range rows;
  int cols;
  Range k;
};

struct Capacities {
  static constexpr bool pads = false;     // whether a tile may hold elements past a live size
  static constexpr bool stacked = false;  // whether the products lie in the rows of one output
  int count, rows, cols, depth;

  static VIDRIAL_FN Capacities assemble(int count, int rows, int cols, int depth) {
    return {count, rows, cols, depth};
  }

  // Every warp calls it, before it looks at a product.
  VIDRIAL_FN void validate() {}
  // Of the output, where no product writes.
  VIDRIAL_FN float filler() const { return 0; }
};

// Products that fill their capacities.
struct Whole : Capacities {
  static VIDRIAL_FN Whole assemble(Capacities most) { return {most}; }
  VIDRIAL_FN bool on_device() const { return false; }
  VIDRIAL_FN Product operator[](int) const { return {{0, rows}, cols, {0, depth}}; }
};

// Each has its own live sizes.
struct Batch : Capacities {
  static constexpr bool pads = true;
  const Integers<1>& m;
  const Integers<1>& n;
  const Integers<1>& k;

  static VIDRIAL_FN Batch assemble(const Integers<1>& m, const Integers<1>& n, const Integers<1>& k,
                                   Capacities most) {
    return {most, m, n, k};
  }
  VIDRIAL_FN bool on_device() const { return m.raw.data || n.raw.data || k.raw.data; }
  VIDRIAL_FN Product operator[](int i) const {
    return {{0, m.live_size(i, rows)}, n.live_size(i, cols), {0, k.live_size(i, depth)}};
  }
};

// For an epilogue that must see a sum of no terms. Such a product has one term, for it to discard.
struct BatchWithSomeK : Batch {
  static VIDRIAL_FN BatchWithSomeK assemble(Batch batch) { return {batch}; }
  VIDRIAL_FN Product operator[](int i) const {
    Product product = Batch::operator[](i);
    return product.k.end = max(product.k.end, 1), product;
  }
};

// Each has a stretch of the rows, or of K. If their ends fall, all are empty and the output is NaN.
template <bool AlongK>
struct Groups : Capacities {
  static constexpr bool stacked = !AlongK;
  const Integers<1>& ends;
  int capacity;

  static VIDRIAL_FN Groups assemble(const Integers<1>& ends, Capacities most) {
    return {most, ends, AlongK ? most.depth : most.rows};
  }
  VIDRIAL_FN void validate() { capacity = ends.falls(count, capacity) ? 0 : capacity; }
  VIDRIAL_FN float filler() const { return capacity ? 0 : not_a_number; }
  VIDRIAL_FN bool on_device() const { return true; }
  VIDRIAL_FN Product operator[](int i) const {
    const int begin = ends.live_size(max(i - 1, 0), i ? capacity : 0);
    const Range own{begin, ends.live_size(i, capacity)};
    return {AlongK ? Range{0, rows} : own, cols, AlongK ? own : Range{0, depth}};
  }
};

}  // namespace vidrial::matmul

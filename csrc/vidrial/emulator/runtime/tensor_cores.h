// ldmatrix, stmatrix, mma.sync and WGMMA. In each 8 x 8 matrix of a fragment, lane l holds row
// l / 4, and the two columns from l % 4 * 2 on. Of TF32 it holds one column, and of 8 bits four.
#pragma once

#include <cstring>

#include "memory.h"
#include "numbers.h"

namespace vidrial::emulator {

inline constexpr int warp_rows = 16, depth = 16, most_cols = 256;

struct MatrixRow {
  uint32_t* words;
  uint32_t address;
};

inline uint16_t* row_at(uint32_t address, Access access) {
  check_alignment(address, piece_bytes);
  return reinterpret_cast<uint16_t*>(check_shared(address, piece_bytes, access));
}

void load_matrices(uint32_t* words, uint32_t address, int count, bool transposed) {
  MatrixRow own{words, address};
  whole_warp("ldmatrix", own, [&](auto&& of) {
    for (int matrix = 0; matrix < count; ++matrix) {
      const uint16_t* rows[8];
      for (int row = 0; row < 8; ++row)
        rows[row] = row_at(of(8 * matrix + row).address, Access::read);
      const auto at = [&](int i, int j) -> uint32_t {
        return transposed ? rows[j][i] : rows[i][j];
      };
      for (int lane = 0; lane < lanes; ++lane) {
        of(lane).words[matrix] = at(lane / 4, lane % 4 * 2) | at(lane / 4, lane % 4 * 2 + 1) << 16;
      }
    }
  });
}

void store_matrices(uint32_t address, const uint32_t* words) {
  require_sm90("stmatrix");
  MatrixRow own{const_cast<uint32_t*>(words), address};
  whole_warp("stmatrix", own, [&](auto&& of) {
    for (int row = 0; row < lanes; ++row) {
      uint16_t* to = row_at(of(row).address, Access::write);
      for (int i = 0; i < 4; ++i) std::memcpy(to + 2 * i, &of(row % 8 * 4 + i).words[row / 8], 4);
    }
  });
}

#ifdef __x86_64__
#define VIDRIAL_WIDE_VECTORS [[gnu::target_clones("avx2", "default")]]
#else
#define VIDRIAL_WIDE_VECTORS
#endif

// d (16 x cols) += a^T b, where a is 16 x 16 and b 16 x cols. The products are summed first.
VIDRIAL_WIDE_VECTORS static void multiply(float* d, const float* a, const float* b, int cols) {
  using Eight [[gnu::vector_size(32), gnu::aligned(4)]] = float;
  for (int col = 0; col < cols; col += 8) {
    for (int first = 0; first < warp_rows; first += 8) {
      Eight sums[8] = {};
      for (int k = 0; k < depth; ++k) {
        const Eight right = *reinterpret_cast<const Eight*>(b + k * cols + col);
#pragma GCC unroll 8
        for (int i = 0; i < 8; ++i) sums[i] += a[k * warp_rows + first + i] * right;
      }
      for (int i = 0; i < 8; ++i)
        *reinterpret_cast<Eight*>(d + (first + i) * cols + col) += sums[i];
    }
  }
}

// With half the depth. A float32 result shows that the chip truncates its sums, so this does too.
VIDRIAL_WIDE_VECTORS static void multiply_tf32(float* d, const float* a, const float* b, int cols) {
  for (int row = 0; row < warp_rows; ++row) {
    for (int col = 0; col < cols; ++col) {
      double sum = d[row * cols + col];
      for (int k = 0; k < depth / 2; ++k) sum += double(a[k * warp_rows + row]) * b[k * cols + col];
      d[row * cols + col] = toward_zero(sum);
    }
  }
}

// With twice the depth. Hopper cuts each term, the old sum too, 13 bits below the largest, and then
// the new sum to 13 bits of fraction.
VIDRIAL_WIDE_VECTORS static void multiply_e4m3(float* d, const float* a, const float* b, int cols) {
  using Eight [[gnu::vector_size(32), gnu::aligned(4)]] = float;
  using Bits [[gnu::vector_size(32)]] = int;
  constexpr int terms = 2 * depth, exponent = 0x7f800000, kept = 13;
  for (int row = 0; row < warp_rows; ++row) {
    for (int col = 0; col < cols; col += 8) {
      Eight& sum = *reinterpret_cast<Eight*>(d + row * cols + col);
      Eight term[terms + 1], plain = term[terms] = sum;
      Bits top = Bits{} + (32 << 23), units = {};
      for (int k = 0; k < terms; ++k)
        plain += term[k] =
            a[k * warp_rows + row] * *reinterpret_cast<const Eight*>(b + k * cols + col);
      for (const Eight& x : term) top = (Bits(x) & exponent) > top ? Bits(x) & exponent : top;
      const Bits unit = top - (kept << 23);
      for (const Eight& x : term)
        units += __builtin_convertvector(x * Eight((254 << 23) - unit), Bits);
      const Bits cut =
          Bits(__builtin_convertvector(units, Eight) * Eight(unit)) & (-1 << (23 - kept));
      sum = top == exponent ? plain : Eight(cut);
    }
  }
}

inline void multiply_int8(float* d, const float* a, const float* b, int cols) {
  multiply(d, a, b, cols), multiply(d, a + depth * warp_rows, b + depth * cols, cols);
}

inline auto* product_of(Element element) {
  switch (element) {
    case Element::tf32:
      return multiply_tf32;
    case Element::e4m3:
      return multiply_e4m3;
    case Element::int8:
      return multiply_int8;
    default:
      return multiply;
  }
}

// Into an operand of `multiply`, whose rows run along K and have `size` elements.
inline void unpack(Element element, const uint32_t* words, int lane, float* operand, int size) {
  for (int i = 0; i < size / 4; ++i) {
    const int row = lane / 4 + i % (size / 8) * 8, k = lane % 4 * 2 + i / (size / 8) * 8;
    if (element == Element::tf32) {
      operand[k / 2 * size + row] = tf32_of(words[i]);
    } else if (is_byte(element)) {
      for (int j = 0; j < 4; ++j)
        operand[(2 * k + j) * size + row] = widen_byte(element, words[i] >> 8 * j);
    } else {
      operand[k * size + row] = widen(element, words[i]);
      operand[(k + 1) * size + row] = widen(element, words[i] >> 16);
    }
  }
}

// Calls f(the number of a lane's register, its place among 16 x cols sums).
template <class F>
void for_each_sum(int lane, int cols, F&& f) {
  for (int i = 0; i < cols / 2; ++i)
    f(i, (lane / 4 + (i & 2) * 4) * cols + i / 4 * 8 + lane % 4 * 2 + i % 2);
}

void mma(Element element, float* d, const uint32_t* a, const uint32_t* b) {
  struct {
    float* d;
    const uint32_t *a, *b;
  } own{d, a, b};
  whole_warp("mma.sync", own, [&](auto&& of) {
    static float left[depth * warp_rows], right[depth * 8], sums[warp_rows * 8];
    for (int lane = 0; lane < lanes; ++lane) {
      unpack(element, of(lane).a, lane, left, warp_rows),
          unpack(element, of(lane).b, lane, right, 8);
      for_each_sum(lane, 8, [&](int i, int place) { sums[place] = of(lane).d[i]; });
    }
    product_of(element)(sums, left, right, 8);
    for (int lane = 0; lane < lanes; ++lane) {
      for_each_sum(lane, 8, [&](int i, int place) { of(lane).d[i] = sums[place]; });
    }
  });
}

// What a register holds while WGMMA owns it: a signalling NaN, which any arithmetic changes.
inline constexpr uint32_t in_flight = 0x7fa1f117;

[[gnu::cold]] inline void check_accumulator_read(const float* at) {
  for (const Accumulator& sums : thread->warp->accumulators) {
    if (size_t(at - sums.registers[thread->index % lanes]) < sums.cols / 2u) {
      fail("reads an accumulator before the gemm_wait of its product");
    }
  }
}

inline void check_untouched(const Accumulator& sums) {
  uint32_t changes = 0;
  for (const float* registers : sums.registers) {
    for (int i = 0; i < sums.cols / 2; ++i)
      changes |= std::bit_cast<uint32_t>(registers[i]) ^ in_flight;
  }
  if (changes) fail("has changed or left an accumulator before the gemm_wait of its product");
}

// Starts reading `size` rows, from `first` on, of the operand that a matrix descriptor describes.
inline void read_operand(Element element, uint64_t descriptor, bool transposed, int first, int size,
                         float* operand) {
  const auto field = [&](int bit) -> uint32_t { return (descriptor >> bit & 0x3fff) * 16; };
  const uint32_t start = field(0), leading = field(16), stride = field(32);
  if (descriptor >> 62 == 0) fail("gives WGMMA an operand with no swizzle, which is not emulated");
  const int line = 256 >> (descriptor >> 62);
  std::vector<uint32_t>& reading = thread->warp->pieces_of_group[thread->product_groups];
  const int row_step = transposed ? 8 : 1, k_step = transposed ? 1 : 8;
  for (int row = first; row < first + size; row += row_step) {
    for (int k = 0; k < depth; k += k_step) {
      const uint32_t offset =
          transposed ? 2 * row / line * leading + 2 * row % line + k / 8 * stride + k % 8 * line
                     : row / 8 * stride + row % 8 * line + 2 * k;
      reading.push_back(swizzled(start + offset, line));
      const auto* piece = reinterpret_cast<const uint16_t*>(begin_async_read(reading.back()));
      const int first_k = element == Element::tf32 ? k / 2 : is_byte(element) ? 2 * k : k;
      float* to = operand + first_k * size + row - first;
      if (element == Element::tf32) {
        for (int i = 0; i < 4; ++i) to[i * size] = tf32_of(piece[2 * i] | piece[2 * i + 1] << 16);
      } else if (is_byte(element)) {
        for (int i = 0; i < 16; ++i) to[i * size] = widen_byte(element, piece[i / 2] >> i % 2 * 8);
      } else {
        for (int i = 0; i < 8; ++i) to[transposed ? i : i * size] = widen(element, piece[i]);
      }
    }
  }
}

// Takes the registers from the warp, unless an earlier WGMMA has them.
template <class Of>
Accumulator& accumulator_of(Of&& of) {
  const Wgmma& first = of(0);
  std::vector<Accumulator>& all = thread->warp->accumulators;
  const auto same = [&](const Accumulator& x) {
    return x.registers[0] == first.d && x.cols == first.cols;
  };
  auto found = std::ranges::find_if(all, same);
  if (found != all.end() && first.accumulate) {
    if (found->group != thread->product_groups) check_untouched(*found);
    return *found;
  }
  Accumulator& sums = found == all.end() ? all.emplace_back() : *found;
  sums.cols = first.cols, sums.sums.assign(warp_rows * first.cols, 0);
  sums.integers = first.element == Element::int8;
  for (int lane = 0; lane < lanes; ++lane) {
    float* d = sums.registers[lane] = of(lane).d;
    if (first.accumulate)
      for_each_sum(lane, sums.cols, [&](int i, int place) {
        sums.sums[place] = sums.integers ? std::bit_cast<int>(d[i]) : d[i];
      });
    std::fill_n(reinterpret_cast<uint32_t*>(d), sums.cols / 2, in_flight);
  }
  return sums;
}

// Each warp computes its 16 rows at once. Nobody may write the operands in shared memory, or see
// the sums, before the wait, so that is the same as computing them then.
void wgmma(const Wgmma& own) {
  require_sm90("WGMMA");
  const bool is_half = own.element == Element::bfloat16 || own.element == Element::float16;
  if (!is_half && (own.transpose_a || own.transpose_b))
    fail("gives WGMMA a transposed operand that is not of 16 bits");
  whole_warp("WGMMA", const_cast<Wgmma&>(own), [&](auto&& of) {
    static float left[2 * depth * warp_rows], right[2 * depth * most_cols];
    for (int lane = 0; lane < lanes; ++lane) {
      const Wgmma& other = of(lane);
      if (other.a != own.a || other.b != own.b || other.cols != own.cols ||
          other.accumulate != own.accumulate) {
        fail("gives WGMMA other operands than lane ", lane, " does");
      }
      if (own.a_words) unpack(own.element, other.a_words, lane, left, warp_rows);
    }
    const int first_row = thread->warp->index % 4 * warp_rows;
    if (!own.a_words) read_operand(own.element, own.a, own.transpose_a, first_row, warp_rows, left);
    read_operand(own.element, own.b, own.transpose_b, 0, own.cols, right);
    Accumulator& sums = accumulator_of(of);
    sums.group = thread->product_groups;
    product_of(own.element)(sums.sums.data(), left, right, own.cols);
  });
}

void wgmma_commit() { ++thread->product_groups; }

void wgmma_wait(int pending) {
  require_sm90("WGMMA");
  whole_warp("gemm_wait", pending, [&](auto&&) {
    Warp& warp = *thread->warp;
    const int end = thread->product_groups - pending;
    auto& groups = warp.pieces_of_group;
    if (groups.empty() || groups.begin()->first >= end) return;
    stall();
    for (; groups.size() && groups.begin()->first < end; groups.erase(groups.begin())) {
      std::ranges::for_each(groups.begin()->second, end_async_read);
    }
    std::erase_if(warp.accumulators, [&](const Accumulator& sums) {
      if (sums.group >= end) return false;
      check_untouched(sums);
      for (int lane = 0; lane < lanes; ++lane) {
        for_each_sum(lane, sums.cols, [&](int i, int place) {
          const float sum = sums.sums[place];
          sums.registers[lane][i] = sums.integers ? std::bit_cast<float>(int(sum)) : sum;
        });
      }
      return true;
    });
  });
}

}  // namespace vidrial::emulator

// Two ways to add a stage's product to the sums. Each thread expands the codes that the tensor
// cores want from it, so the weights exist in 16 bits only in registers, and need no repacking.
#pragma once

#include <vidrial/nvfp4/format.cuh>

namespace vidrial::nvfp4 {

// Expanded weights are exact, but 2^7 too small: the largest scale must fit T times its code_unit.
inline constexpr int headroom_bits = 7;

// At the thread's `own` place plus a constant `step`, whose row is a multiple of eight. Only a step
// by whole pieces of 16 bytes meets the swizzle, so a few addresses serve all the stages.
template <class Word, class View>
VIDRIAL_FN Word read(View view, Place own, Place step) {
  const int bytes = View::bytes_to(step.row, step.col), pieces = bytes % View::swizzle_bytes & ~15;
  const uint32_t at = view.origin + (View{0}.address(own.row, own.col) ^ pieces) + bytes - pieces;
  return *static_cast<const Word*>(__cvta_shared_to_generic(at));
}

// What both know. They take 64 of K at a time, and four lanes share each row.
template <class T>
struct Expansion {
  static VIDRIAL_FN int lane() { return lane_index() % 4; }

  static VIDRIAL_FN uint32_t two_factors(unsigned short scales) {
    constexpr float unit = code_unit<T> / (1 << headroom_bits);
    const float2 two = two_scales(scales);
    return arch::pack<T>(two.x * unit, two.y * unit);
  }

  static VIDRIAL_FN uint32_t scaled(uint32_t codes, uint32_t factors, bool by_second) {
    using Pair = conditional_t<is_same_v<T, bfloat16>, __nv_bfloat162, __half2>;
    const uint32_t factor = arch::repeat_half(factors, by_second);
    const Pair product =
        __hmul2(reinterpret_cast<const Pair&>(codes), reinterpret_cast<const Pair&>(factor));
    return reinterpret_cast<const uint32_t&>(product);
  }
};

// For many activations, which WGMMA reads where they lie. A lane then needs every fourth byte.
template <class T>
struct InOrder : Expansion<T> {
  using E = Expansion<T>;

  template <class Sums, class Lines, class Activations>
  static VIDRIAL_FN void add(Sums& sums, Lines own, Activations activations) {
    uint32_t factors[2];
    unroll<Activations::cols / 64>([&](int slice) {
      MmaFragment<T, 64> weights;
      unroll<2>([&](int slot) {
        if (slice % 2 == 0) {  // each lane converts two of the row's next eight scales
          factors[slot] = E::two_factors(
              own.template scales<unsigned short>(0, slot, 2 * E::lane(), 4 * slice));
        }
        unroll<2>([&](int half) {
          const int piece = 2 * slice + half;
          const uint32_t two = __shfl_sync(~0u, factors[slot], piece % 4, 4);
          unroll<4>([&](int i) {
            const Byte byte = own.template codes<Byte>(0, slot, E::lane(), 16 * piece + 4 * i);
            weights.words()[8 * half + 2 * i + slot] =
                E::scaled(neighbouring_codes<T>(byte), two, i / 2);
          });
        });
      });
      gemm_add(sums, weights, activations.template col_group<64>(slice));
      gemm_wait<1>(sums);
    });
    gemm_wait(sums);
  }
};

// For few activations. A lane takes a whole block, in the order that is cheapest to expand, and
// shuffles its activations to match. A sum does not mind, but only mma.sync takes them so. The
// shuffled activations serve so many Groups of rows.
template <class T, int Groups>
struct Shuffled : Expansion<T> {
  using E = Expansion<T>;

  template <class Sums, class Lines, class Activations>
  static VIDRIAL_FN void add(Sums& sums, Lines own, Activations activations) {
    unroll<Activations::cols / 64>([&](int slice) {
      uint32_t weights[Groups][2][4][2];  // then by word, pair and row: the order of mma's a
      unroll<Groups>([&](int group) {
        const auto scale = [&](int slot) {
          return own.template scales<Byte>(group, slot, E::lane(), 4 * slice);
        };
        const uint32_t factors = E::two_factors(scale(0) | scale(1) << 8);
        unroll<2>([&](int slot) {
          const uint2 words = own.template codes<uint2>(group, slot, 8 * E::lane(), 32 * slice);
          unroll<8>([&](int i) {
            const uint32_t pair = codes_four_apart<T>(i < 4 ? words.x : words.y, i % 4);
            weights[group][i / 4][i % 4][slot] = E::scaled(pair, factors, slot);
          });
        });
      });
      unroll<Activations::rows / 8>([&](int n) {
        unroll<2>([&](int word) {
          const Place first{lane_index() / 4, block * E::lane()};
          const uint4 x = read<uint4>(activations, first, {8 * n, 64 * slice + 8 * word});
          const uint32_t pairs[] = {__byte_perm(x.x, x.z, 0x5410), __byte_perm(x.x, x.z, 0x7632),
                                    __byte_perm(x.y, x.w, 0x5410), __byte_perm(x.y, x.w, 0x7632)};
          unroll<2 * Groups>([&](int i) {
            float* four = sums.values + i % Groups * Activations::rows / 2 + 4 * n;
            arch::mma<T>(four, weights[i % Groups][word][i / Groups * 2], pairs + i / Groups * 2);
          });
        });
      });
    });
  }
};

}  // namespace vidrial::nvfp4

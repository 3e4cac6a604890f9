// Everything that the matrix product derives from its config.
#pragma once

#include <vidrial/core.cuh>

namespace vidrial::matmul {

// A tile of Lines rows of a, or columns of b, by Depth. In memory K is its contiguous dimension,
// unless it is Transposed.
template <class T, int Lines, int Depth, bool Transposed>
struct Operand {
  using Tensor = Tma<const T, 3, Transposed ? Depth : Lines, Transposed ? Lines : Depth>;
  using Tile = typename Tensor::Tile;

  static VIDRIAL_FN void load(const Tensor& from, Tile& to, int batch, int line, int k,
                              arch::Barrier& done) {
    from.load(to.view(), {batch, Transposed ? k : line, Transposed ? line : k}, done);
  }

  // Lines x Depth, whichever way it lies.
  static VIDRIAL_FN auto view(const Tile& tile) {
    if constexpr (Transposed) return tile.view().transposed();
    else return tile.view();
  }
};

template <class Config>
struct Layouts {
  using T = typename Config::dtype;
  using Team = Roles<Config::warpgroups, 40>;
  static constexpr int rows = Config::warpgroups * mma_rows, cols = Config::cols;
  static constexpr int depth = Config::depth;

  using A = Operand<T, rows, depth, Config::transposed_a>;
  using B = Operand<T, cols, depth, Config::transposed_b>;
  using Sums = Accumulator<cols>;

  struct Stage {
    typename A::Tile a;
    typename B::Tile b;

    VIDRIAL_FN const Stage* view() const { return this; }
  };
  using Stages = Ring<Stage, Config::stages>;

  // A staged output leaves a few columns at a time, which saves shared memory for the stages.
  static constexpr int output_cols = Config::staged_cols ? Config::staged_cols : cols;
  using Writer =
      conditional_t<Config::staged_cols != 0, StagedOutput<T, 3, output_cols, Config::warpgroups>,
                    DirectOutput<T, 3, cols, Config::aligned_output>>;

  // How many parts of a split tile fit a thread's registers at once.
  static constexpr int parts_together = ceil_div(hopper ? 256 : 128, cols);

  struct Shared : Parts<Stages, typename Writer::Shared> {
    VIDRIAL_FN auto& stages() { return this->template part<0>(); }
    VIDRIAL_FN auto& outputs() { return this->template part<1>(); }
  };

  static constexpr void describe(Facts& facts) {
    facts.number("stage bytes", sizeof(Stage));
    facts.layout<typename A::Tile>("a");
    facts.layout<typename B::Tile>("b");
    facts.layout<Sums>("sums");
  }
};

}  // namespace vidrial::matmul

// The queries' gradient in a keys' pass. A step's dS goes through shared memory, and each warpgroup
// multiplies one piece of dS K. The jobs that visit a tile of queries add their pieces to a float32
// sum in the order of their keys, which makes the result deterministic. The first stores its piece
// instead, and the last writes the gradient.
#pragma once

#include <vidrial/attention/variants/variants.cuh>

namespace vidrial::attention {

// What a job does with a step's pieces. Jobs are named by their first keys.
struct Turn {
  static constexpr int none = -1;
  int previous = none;
  bool adds = false, last = false;

  VIDRIAL_FN bool follows() const { return previous != none; }
};

// A step's tile of the queries' gradient.
struct QueryTile {
  int batch, head;
  Range rows;  // as far as the end of its sequence
};

struct NoQueryGradient {
  struct Tensors {
    static VIDRIAL_FN Tensors assemble() { return {}; }
  };
};

struct NoQueryExchange {
  using Shared = NoPipeline;

  VIDRIAL_FN NoQueryExchange(Shared&, NoQueryGradient::Tensors) {}
};

template <class Config, class Policies>
struct QueryGradient {
  using T = typename Config::dtype;
  static constexpr int warpgroups = Config::warpgroups, keys = warpgroups * mma_rows;
  static constexpr int width = round_up(Config::head_size, 64);
  static constexpr int pieces_across = warpgroups / (Config::tile / mma_rows);
  static constexpr int piece_cols = width / pieces_across;
  static_assert(Config::tile % mma_rows == 0 && keys % Config::tile == 0);
  using Piece = Accumulator<piece_cols>;

  // The sums are scratch, so a piece lies in them in whatever order its threads store fastest.
  static constexpr int line = 32, piece_lines = mma_rows * piece_cols / line;
  using Sums = Tma<float, 3, piece_lines, line>;
  using Output = DirectOutput<T, 4, piece_cols, Config::aligned_output>;

  struct Tensors {
    const Sums& sums;  // (head, line, column)
    const Counters& semaphores;
    const typename Output::Tensor& gradient;
    float scale;
    int interleaved;  // for the tile scheduler

    static VIDRIAL_FN Tensors assemble(const Sums& sums, const Counters& semaphores,
                                       const typename Output::Tensor& gradient, float scale,
                                       int interleaved) {
      return {sums, semaphores, gradient, scale, interleaved};
    }
  };

  // Where a warpgroup's piece of one step lies in the scratch, which is padded for each sequence.
  struct Slot {
    int head, line, semaphore;
  };

  static VIDRIAL_FN Slot slot_of(const Tensors& tensors, const Policies& policies,
                                 const typename Policies::Assignment& job, Step step,
                                 int warpgroup) {
    constexpr int padding = 128;
    const int heads = tensors.sums.size(0);
    const unsigned query = policies.sequences.cols_before(job) + job.batch * padding + step.col();
    return {step.head, int(query * (width / line) + warpgroup * piece_lines),
            int((query / mma_rows * heads + step.head) * warpgroups + warpgroup)};
  }

  // A whole warp must ask.
  static VIDRIAL_FN Turn turn_of(const Policies& policies, typename Policies::Assignment job,
                                 Step step) {
    job.head = step.head;
    if (policies.nearest_visitor(job, step.col(), 0, 1) != job.row) return {};
    return {policies.nearest_visitor(job, step.col(), -1, -1), true,
            policies.nearest_visitor(job, step.col(), 1, 1) == Turn::none};
  }

  using ScoreGradients = SharedTile<T, keys, Config::tile>;

  // Starts piece = dS K, as one product for each warpgroup's resident keys.
  template <class Resident>
  static VIDRIAL_FN void multiply(Piece& piece, const ScoreGradients& score_gradients,
                                  const Resident& resident, int warpgroup) {
    const Place place = place_of_piece(warpgroup);
    unroll<warpgroups>([&](int group) {
      const auto own = score_gradients.view().template row_group<mma_rows>(group);
      const auto a = own.template col_group<mma_rows>(place.row).transposed();
      const auto b = resident.tile_of(group)->scored().template col_group<piece_cols>(place.col);
      if (group == 0) gemm(piece, a, b.transposed());
      else gemm_add(piece, a, b.transposed());
    });
  }

  // The lines are in global or in shared memory.
  static VIDRIAL_FN void add_sum(Piece& piece, const float* lines) {
    for_each_vector(lines, [&](const float* at, int first) {
      float sum[4];
      detail::read_vector<4>(sum, at);
      unroll<4>([&](int i) { piece.values[first + i] += sum[i]; });
    });
  }

  static VIDRIAL_FN void store_sum(float* lines, const Piece& sum) {
    for_each_vector(lines,
                    [&](float* at, int first) { detail::write_vector<4>(at, sum.values + first); });
  }

  static VIDRIAL_FN QueryTile tile_of(const Policies& policies,
                                      const typename Policies::Assignment& job, Step step) {
    const auto all = policies.sequences.cols(job);
    return {job.batch, step.head, {all.begin + step.col(), all.begin + all.size()}};
  }

  static VIDRIAL_FN void write(const Tensors& to, QueryTile tile, Piece& piece, int warpgroup) {
    const auto [down, across] = place_of_piece(warpgroup);
    scale_rows(piece, PerRow<float, typename Piece::Partition>(to.scale));
    const auto matrix = rows_of(to.gradient.matrix(tile.batch, tile.head), tile.rows);
    store(matrix.from(down * mma_rows, across * piece_cols), widen(convert<T>(piece)));
  }

 private:
  // Calls f(address, first value) for each four of this thread's values.
  template <class Float, class F>
  static VIDRIAL_FN void for_each_vector(Float* lines, F&& f) {
    using P = typename Piece::Partition;
    lines += 4 * P::thread();
    unroll<P::values / 4>([&](int i) { f(lines + 4 * P::threads * i, 4 * i); });
  }

  // In pieces.
  static VIDRIAL_FN Place place_of_piece(unsigned warpgroup) {
    return {pieces_across < warpgroups ? int(warpgroup / pieces_across) : 0,
            int(warpgroup % pieces_across)};
  }
};

}  // namespace vidrial::attention

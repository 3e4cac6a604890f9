// Split-D, for heads whose tiles and sums do not fit an SM: those over 256, and all in float32.
// Tiles come in chunks of Config::depth columns, as in a GEMM. A block sums only one slice of the
// result's columns, so each of Config::slices blocks finds the same scores.
// With a depth of 0, a head is one chunk and one slice.
#pragma once

#include <vidrial/attention/variants/fp8_cache.cuh>

namespace vidrial::attention {

template <class Config, int Size>
struct HeadSplit {
  // Whole heads are padded to rows of 64 bytes, the least that TMA moves at full speed.
  static constexpr int chunk_cols = Config::depth ? Config::depth : round_up(Size, 32);
  static constexpr int chunks = ceil_div(Size, chunk_cols);
  static constexpr int slice_chunks = ceil_div(chunks, Config::slices);
  static constexpr int slice_cols = Config::depth ? slice_chunks * chunk_cols : Size;

  static VIDRIAL_FN int first_col() { return Config::slices > 1 ? blockIdx.y * slice_cols : 0; }
};

// Streamed float32 tensors may come split into parts: see split_operand.cuh.
template <class Config>
using StreamedType =
    conditional_t<(Config::parts > 1), bfloat16,
                  conditional_t<has_fp8_cache<Config>, float8_e4m3, typename Config::dtype>>;

template <class Config, int Rows, class Tensor>
using StreamedTile =
    conditional_t<(Config::parts > 1), SplitTile<Config::parts, Rows, Config::depth>,
                  WideTile<Config, Tensor>>;

// Calls f(first column) for each chunk of a head, or of this block's slice of it.
template <class Head, bool OfSlice = false, class F>
VIDRIAL_FN void for_each_chunk(F&& f) {
#pragma unroll 1
  for (int chunk = 0; chunk < (OfSlice ? Head::slice_chunks : Head::chunks); ++chunk)
    f(OfSlice * Head::first_col() + chunk * Head::chunk_cols);
}

template <int Parts, class Producer, class Tensor, class Rows, class Metadata>
VIDRIAL_FN void push_parts(Producer& pipeline, const Tensor& tensor, Rows rows,
                           const int (&corner)[4], Metadata metadata) {
  if constexpr (Parts == 1) {
    pipeline.push(rows_of(tensor, rows), corner, metadata);
  } else {
    const int batches = unsigned(tensor.size(0)) / Parts;  // packed sequences share one
    pipeline.push(Parts * Tensor::bytes, metadata, [&](auto& tile, arch::Barrier& done) {
      unroll<Parts>([&](int part) {
        const int batch = part * batches + min(corner[0], batches - 1);
        rows_of(tensor, rows)
            .load(tile.view()[part], {batch, corner[1], corner[2], corner[3]}, done);
      });
    });
  }
}

// Of a float32 fragment, what `multiply` takes.
template <class Config, class P>
VIDRIAL_FN auto as_operand(const Fragment<float, P>& x) {
  if constexpr (Config::parts > 1) return split<Config::parts>(x);
  else return convert<typename Config::dtype>(x);
}

// A float32 product, which frees its chunk.
template <class Config, class C, class A, class B, class Columns>
VIDRIAL_FN void multiply(C& c, A& a, B b, bool keep, Columns& columns) {
  if constexpr (Config::parts > 1) gemm_add_split(c, a, b, keep);
  else gemm_add(c, a, b, keep);
  gemm_wait(c);
  Config::parts > 1 ? columns.pop_unfenced() : columns.pop();
}

// scores = rows columns^T, over the chunks of a head. Rows that are `kept` serve the next step too.
template <class Config, class Head, class P, class Rows, class Columns>
VIDRIAL_FN void multiply_chunks(Fragment<float, P>& scores, Rows& rows, Columns& columns,
                                bool kept) {
  const auto release_previous = [&] {
    columns.release_previous();
    if (!kept) rows.release_previous();
  };
  fill(scores, 0.f);  // or ptxas keeps the last step's alive
#pragma unroll 1
  for (int chunk = 0; chunk < Head::chunks; ++chunk) {
    rows.wait();
    if constexpr (is_half<typename Config::dtype>) {
      columns.wait();
      gemm_add(scores, rows.tile(), columns.tile());
      gemm_wait<1>();
      if (chunk > 0) release_previous();
      rows.advance(), columns.advance();
    } else {
      Accumulator<Config::depth> own;
      load(own, rows.tile());
      auto operand = as_operand<Config>(own);
      kept ? rows.advance() : rows.pop();
      columns.wait();
      multiply<Config>(scores, operand, columns.tile(), true, columns);
    }
  }
  if constexpr (is_half<typename Config::dtype>) gemm_wait(scores), release_previous();
  if (kept) rows.rewind(Head::chunks);
}

// sum += weights columns, over the chunks of a slice.
template <class Config, class S, class P, class Columns>
VIDRIAL_FN void add_chunks(Fragment<float, S>& sum, const Fragment<float, P>& weights,
                           Columns& columns) {
  using Chunk = Accumulator<Config::depth>;
  auto operand = as_operand<Config>(weights);
  unroll<S::cols / Config::depth>([&](int chunk) {
    Chunk& own = reinterpret_cast<Chunk*>(&sum)[chunk];
    columns.wait();
    if constexpr (is_half<typename Config::dtype>) {
      gemm_add(own, operand, columns.tile().transposed());
      if (chunk > 0) gemm_wait<1>(), columns.release_previous();
      columns.advance();
    } else {
      // The tensor cores truncate as they add, so a long sum there would drift towards zero.
      Chunk term;
      discard(term);
      multiply<Config>(term, operand, columns.tile().transposed(), false, columns);
      for_each_element<typename Chunk::Partition>([&](Element e) { own[e] += term[e]; });
    }
  });
  if constexpr (is_half<typename Config::dtype>) gemm_wait(sum), columns.release_previous();
}

}  // namespace vidrial::attention

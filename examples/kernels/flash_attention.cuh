// FlashAttention's forward. A block has one tile of queries, and streams keys and values past it.
#include <vidrial/core.cuh>

using namespace vidrial;

template <class Config>
struct Attention {
  using T = typename Config::dtype;
  using Roles = WarpRoles<Config::warpgroups>;
  static constexpr int threads = Roles::threads, rows = Config::warpgroups * mma_rows;
  static constexpr int size = Config::head_size, key_tile = Config::key_tile;
  static constexpr auto precision = Config::tf32 ? Precision::high : Precision::highest;

  using Queries = Tma<const T, 4, rows, size>;
  using Keys = Tma<const T, 4, key_tile, size>;
  using Output = DirectOutput<T, 4, size, true>;
  using P = typename Accumulator<key_tile>::Partition;

  struct Shared {
    Pipeline<typename Queries::Tile, 1> q;
    Pipeline<typename Keys::Tile, 2> k, v;
  };

  static VIDRIAL_FN void run(Shared& shared, const Queries& q, const Keys& k, const Keys& v,
                             const typename Output::Tensor& out, float scale_log2) {
    // The last tile goes first, for with a causal mask it has the most keys.
    const int tiles = ceil_div(q.size(2), rows);
    const auto place = unravel(blockIdx.x, tiles, q.size(1));
    const int first_row = (tiles - 1 - place[0]) * rows, head = place[1], batch = place[2];
    const auto keys_of = [&](int row) {
      return Config::causal ? min(row + 1, k.size(2)) : k.size(2);
    };
    const int end = keys_of(first_row + rows - 1);

    constexpr int warps = Roles::consumer_warps;
    if (threadIdx.x == 0) shared.q.init(warps), shared.k.init(warps), shared.v.init(warps);
    __syncthreads();

    const auto produce = [&] {
      PipelineProducer(shared.q).push(q, {batch, head, first_row, 0});
      PipelineProducer keys(shared.k), values(shared.v);
#pragma unroll 1
      for (int key = 0; key < end; key += key_tile) {
        keys.push(k, {batch, head, key, 0}), values.push(v, {batch, head, key, 0});
      }
    };

    const auto consume = [&](int warpgroup) {
      PipelineConsumer<decltype(shared.q)> queries(shared.q);
      PipelineConsumer<decltype(shared.k)> keys(shared.k), values(shared.v);
      const auto own_queries = queries.tile().template row_group<mma_rows>(warpgroup);
      const int own_row = first_row + warpgroup * mma_rows;
      Accumulator<size> sums = {};
      PerRow<float, P> top(-infinity), total(0);
      queries.wait();

      for (int key = 0; key < end; key += key_tile) {
        Accumulator<key_tile> scores;
        keys.wait();
        gemm<precision>(scores, own_queries, keys.tile());
        gemm_wait(scores), keys.pop();
        if (key + key_tile > keys_of(own_row)) {
          fill_from_column(scores, -infinity,
                           [&](int row) { return keys_of(own_row + row) - key; });
        }

        // The online softmax: what has been summed so far shrinks as a row's maximum grows.
        PerRow<float, P> shrink = reduce_rows(scores, Max{});
        for_each_row<P>([&](Element row) {
          const float new_top = fmaxf(top[row], shrink[row]);
          shrink[row] = fast_exp2((top[row] - new_top) * scale_log2);
          top[row] = new_top, total[row] *= shrink[row];
        });
        for_each_element<P>(
            [&](Element e) { scores[e] = fast_exp2((scores[e] - top[e]) * scale_log2); });
        fold_rows(total, scores, Sum{});
        scale_rows(sums, shrink);

        auto weights = convert<T>(scores);
        values.wait();
        gemm_add<precision>(sums, weights, values.tile().transposed());
        gemm_wait(sums), values.pop();
      }

      total = combine_threads<P>(total, Sum{});
      for_each_row<P>([&](Element row) { total[row] = 1 / total[row]; });
      scale_rows(sums, total);
      typename Output::Shared none;
      Output::write(out, {batch, head, own_row, 0}, sums, none, warpgroup);
    };

    Roles::split(produce, consume);
  }
};

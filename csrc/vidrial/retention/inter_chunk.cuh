// The inter-chunk part: products of tokens with the state that their chunk reads. One warp streams
// the state in, a pair at a time, and each consumer warpgroup has 64 tokens.
#pragma once

#include <vidrial/retention/features.cuh>
#include <vidrial/retention/gates.cuh>

namespace vidrial::retention {

template <class Config>
using Rotation = PingPong<Config::ping_pong ? Config::warpgroups : 1>;

// features(x) state, decayed. It gives the queries' numerators and denominators, and with the keys
// and a state's gradient, that of v.
template <class Config>
struct Read {
  using S = Sizes<Config>;
  using P = MmaPartition<mma_rows, S::wide>;
  static constexpr int state_rows = S::wide;
  static constexpr bool takes_operands = false;

  template <class Own, class States>
  static VIDRIAL_FN auto multiply(const Own& own, States& states, const Rotation<Config>& ping_pong,
                                  const Work& work, Gates gates, const Side& side, int key_head) {
    const auto tokens = own.tokens.view();
    const auto decays = gates.decays(gates.of_rows<P>(work.batch, key_head, work.rows.begin), side,
                                     work.batch, key_head, work.rows.begin);
    Accumulator<S::wide> sums;
    discard(sums);
#pragma unroll 1
    for (int high = 0; high < S::blocks; ++high) {
      const WholeBlock<typename S::T> block(tokens, high);
#pragma unroll 1
      for (int low = 0; low <= high; ++low) {
        Features features = features_of(block, share_of_block<typename S::T>(tokens, low));
        states.wait(), ping_pong.wait();
        gemm_add(sums, features, states.tile(), high > 0);
        ping_pong.arrive();
        gemm_wait(sums);
        states.pop_unfenced();
      }
    }
    scale_rows(sums, decays);

    cuda::std::pair<Accumulator<Config::value_size>, PerRow<float, P>> result;
    memcpy(result.first.values, sums.values, sizeof(result.first.values));
    const float* last = sums.values + Config::value_size / 2;
    for_each_row<P>([&](Element e) { result.second[e] = last[e.value]; });
    return result;
  }
};

// The gradient of x, from that of its features, operands state^T. Half its product with x is the
// gradient of the token's own decay.
template <class Config>
struct Contract {
  using S = Sizes<Config>;
  using T = typename S::T;
  using P = MmaPartition<mma_rows, Config::head_size>;
  using Share = Accumulator<block_size>;
  static constexpr int state_rows = S::deep, share = Share::Partition::values;
  static constexpr bool takes_operands = true;

  template <class Own, class States>
  static VIDRIAL_FN auto multiply(const Own& own, States& states, const Rotation<Config>& ping_pong,
                                  const Work&, Gates, const Side&, int) {
    const auto tokens = own.tokens.view();
    MmaFragment<bfloat16, S::deep> operands;
    load(operands, own.operands.view().template first_cols<S::deep>());
    Fragment<float, P> d_x;
    fill(d_x, 0.f);

#pragma unroll 1
    for (int high = 0; high < S::blocks; ++high) {
      const WholeBlock<T> block(tokens, high);
      float d_high[P::slots][block_size] = {};
      unroll<S::blocks>([&](int low) {
        if (low > high) return;
        Accumulator<pair_features> d_features;
        states.wait(), ping_pong.wait();
        gemm(d_features, operands, states.tile().transposed());
        ping_pong.arrive();
        const Share x = convert<float>(share_of_block<T>(tokens, low));
        gemm_wait(d_features);
        states.pop_unfenced();
        for_each_element<Features::Partition>([&](Element e) {
          const int u = e.value / share, w = e.value % share;
          d_x.values[low * share + w] += d_features[e] * block.at(e.slot, u);
          d_high[e.slot][u] += d_features[e] * x.values[w];
        });
      });
      const Share sums = sum_and_share(d_high);
      unroll<P::values>(
          [&](int i) { d_x.values[i] += i / share == high ? sums.values[i % share] : 0; });
    }

    Fragment<T, P> x;
    load(x, tokens);
    auto products = convert<float>(x);
    for_each_element<P>([&](Element e) { products[e] *= d_x[e] / 2; });
    return cuda::std::pair(d_x, reduce_rows(products, Sum{}));
  }

 private:
  // Adds up the four lanes of a row, and leaves each the two columns that are its own.
  static VIDRIAL_FN Share sum_and_share(float (&partial)[P::slots][block_size]) {
    Share sums;
    unroll<P::slots>([&](int slot) {
      float* x = partial[slot];
      unroll<2>([&](int round) {
        const int bit = 2 >> round, kept = 2 * bit;
        const bool upper = lane_index() & bit;
        unroll<block_size / 2>([&](int u) {
          if (u >= kept) return;
          const float given = __shfl_xor_sync(~0u, upper ? x[u] : x[kept + u], bit);
          x[u] = (upper ? x[kept + u] : x[u]) + given;
        });
      });
      sums.values[2 * slot] = x[0], sums.values[2 * slot + 1] = x[1];
    });
    return sums;
  }
};

template <class Config>
struct InterChunk {
  using S = Sizes<Config>;
  using Product = conditional_t<Config::contract, Contract<Config>, Read<Config>>;
  using Roles = WarpRoles<Config::warpgroups, 32>;
  using States = Tma<const bfloat16, 5, Product::state_rows, pair_features>;
  static constexpr int threads = Roles::threads, warpgroups = Config::warpgroups;

  struct Tokens {
    typename S::Tokens::Tile tokens;

    VIDRIAL_FN const Tokens* view() const { return this; }
  };
  struct TokensAndOperands : Tokens {
    typename S::Operands::Tile operands;

    VIDRIAL_FN const TokensAndOperands* view() const { return this; }
  };
  using Own = conditional_t<Product::takes_operands, TokensAndOperands, Tokens>;
  using Operands =
      conditional_t<Product::takes_operands, typename S::Operands, Global<const bfloat16, 4>>;
  using ResidentPipeline = Pipeline<Own, Config::resident_stages * warpgroups, Work>;
  using StatePipeline = Pipeline<typename States::Tile, Config::stages>;
  struct Shared {
    ResidentPipeline own;
    StatePipeline states;
  };

  // `states` is (batch and head, chunk, pair, column, feature). The results hold the side's span.
  static VIDRIAL_FN void run(Shared& shared, const typename S::Tokens& x, const Operands& operands,
                             const States& states, const Global<bfloat16, 4, 8>& vectors,
                             const Global<float, 3>& numbers, Gates gates, Side side) {
    if (threadIdx.x == 0) {
      shared.own.init(warpgroup_threads / warp_threads);
      shared.states.init(Roles::consumer_warps);
    }
    __syncthreads();
    const int group = x.size(1) / gates.heads(), first_row = side.span().begin;

    const auto produce = [&] {
      PipelineProducer own(shared.own);
      PipelineProducer pipeline(shared.states);
      for_each_work<InOrderScheduler, warpgroups * mma_rows>(
          side, x.size(0), x.size(1), [&](Work work) {
#pragma unroll 1
            for (int warpgroup = 0; warpgroup < warpgroups; ++warpgroup) {
              const Work share = work.share_of(warpgroup);
              const int batch = work.batch, head = work.head, row = share.rows.begin;
              own.push(sizeof(Own), share, [&](Own& to, arch::Barrier& done) {
                x.load(to.tokens.view(), {batch, head, row, 0}, done);
                if constexpr (Product::takes_operands) {
                  operands.load(to.operands.view(), {batch, head, row - first_row, 0}, done);
                }
              });
            }
            const int state = work.batch * gates.heads() + work.head / group;
#pragma unroll 1
            for (int pair = 0; pair < S::pairs; ++pair)
              pipeline.push(states, {state, work.chunk, pair, 0, 0});
          });
#pragma unroll 1
      for (int warpgroup = 0; warpgroup < warpgroups; ++warpgroup) own.push_metadata({});
    };

    Roles::split(produce, [&](int warpgroup) {
      PipelineConsumer<ResidentPipeline, warpgroups> own(shared.own, warpgroup);
      PipelineConsumer<StatePipeline> pipeline(shared.states);
      const Rotation<Config> ping_pong(warpgroup);
      for (own.wait(); uniform(bool(own.metadata())); own.wait()) {
        const Work work = own.metadata();
        if (uniform(work.rows.size()) <= 0) {
          own.pop();
          for (int pair = 0; pair < S::pairs; ++pair) {
            pipeline.wait(), ping_pong.wait();
            ping_pong.arrive(), pipeline.pop_unfenced();
          }
          continue;
        }
        const auto [vector, number] = Product::multiply(*own.tile(), pipeline, ping_pong, work,
                                                        gates, side, work.head / group);
        own.pop();
        const int row = work.rows.begin - first_row;
        store(vectors.matrix(work.batch, work.head).from(row), widen(convert<bfloat16>(vector)));
        store_rows<typename Product::P>(numbers.column(work.batch, work.head).from(row), number);
        __syncwarp();
      }
    });
  }
};

}  // namespace vidrial::retention

// Mistakes that must not compile, one a line. The comment has some words of the sentence that the
// line gets. A template reports once, so no two lines share an instantiation.
#include <vidrial/core.cuh>

using namespace vidrial;

template <int Cols, int Run = 1>
using Row = RowMajorPartition<1, Cols, 1, 32, Run>;
template <class T, int Rows, int Cols>
using View = typename SharedTile<T, Rows, Cols>::View;
using Tiles = Tma<const bfloat16, 2, 64, 64>;

// Stands for a variable of that type.
template <class T>
VIDRIAL_FN T& a();

// clang-format off
template <class Config>
struct Misuses {
  static constexpr int threads = 128;

  static VIDRIAL_FN void run(Global<const bfloat16, 2> in, Global<bfloat16, 2> out, Global<float, 1> vector) {
    Fragment<bfloat16, Row<32>> x;
    Fragment<float, Row<32>> y;
    PerRow<float, Row<32>> rows;
    Accumulator<64> c;
    const View<bfloat16, 64, 64> tile{};
    arch::Barrier& done = a<arch::Barrier>();

    load(y, in.matrix());  // load does not convert
    load(x, a<View<float16, 1, 32>>());  // load does not convert
    load(x, in);  // load takes a Fragment, and then a view
    load(x, tile);  // the same rows and columns
    store(out.matrix(), y);  // store does not convert
    store(a<View<float16, 64, 64>>(), c);  // store does not convert
    store(in.matrix(), x);  // is an input
    store(x, out.matrix());  // store takes a view
    const auto column = load_rows(vector.column());  // load_rows<P> takes a partition
    store_rows<Row<32>>(out.column(0), rows);  // a PerRow of the view's dtype
    load_unaligned(x, in.row(0), 0);  // in runs of 16 bytes
    store_unaligned(out, 0, x);  // store_unaligned takes a view
    load_async(tile, in.matrix(), done);  // 32-bit elements
    add_to(out.matrix(), x);  // Global<float, Rank, 2>
    add_to(a<GlobalView<float, 2>>(), y);  // an even length
    fill(rows, 0);  // fill takes a Fragment
    const auto same = convert(x);  // convert<T> takes the new dtype
    widen(c);  // 8- or 16-bit values

    in.matrix(0);  // each dimension but the last two
    vector.matrix();  // only row() and column()
    in.row();  // each dimension but the last
    a<Integers<1>>().at(0);  // the value of None
    a<Integers<2>>().live_size(0, 1);  // of one dimension
    Global<float, 6> six;  // from 1 to 5 dimensions

    Fragment<float, Row<100>> uneven;  // ThreadCols * Run must divide Cols
    Fragment<float, Row<64, 4>> narrow;  // ThreadCols * Run must divide Cols
    Accumulator<20> twenty;  // 8 columns
    for_each_element<decltype(y)>([](Element) {});  // not a fragment
    const auto top = reduce_rows(x, Max{});  // a Fragment of float
    reduce_rows(y, [](float p, float q) { return p + q; });  // with an identity
    reduce_rows(a<Fragment<float, RowMajorPartition<1, 96, 1, 96, 1>>>(), Sum{});  // a power of two
    reduce_rows(a<Fragment<float, RowMajorPartition<1, 16, 1, 16, 1>>>(), Sum{});  // whole warps
    fold_rows(rows, c, Sum{});  // in one partition
    combine_threads(rows, Sum{});  // combine_threads<P> takes a partition
    scale_rows(x, rows);  // scale_rows takes a Fragment of float

    SharedTile<bfloat16, 12, 64> twelve;  // or a multiple of 8
    SharedTile<bfloat16, 64, 8> thin;  // a multiple of 32 bytes
    tile.row_group<24>(0);  // divides the rows
    tile.col_group<24>(0);  // divides the columns
    tile.first_cols<128>();  // more columns than the view has

    gemm(a<MmaFragment<bfloat16, 64>>(), tile, tile);  // an Accumulator, which is float32
    gemm(c, tile, a<SharedTile<bfloat16, 64, 64>>());  // b must be a shared view
    gemm(c, tile, a<MmaFragment<bfloat16, 64>>());  // b must be a shared view
    gemm(c, in.matrix(), tile);  // a must be a shared view
    gemm(c, a<const MmaFragment<bfloat16, 64>>(), tile);  // that is not const
    gemm(c, x, tile);  // must be an MmaFragment
    gemm(c, a<View<float16, 64, 64>>(), tile);  // must have one dtype
    gemm(c, a<View<int, 64, 64>>(), a<View<int, 64, 64>>());  // must have one dtype
    gemm_add(c, a<Accumulator<64>>(), tile);  // must have one dtype
    gemm(c, a<View<bfloat16, 128, 64>>(), tile);  // must have 64 rows
    gemm(c, a<View<bfloat16, 64, 32>>(), a<View<bfloat16, 32, 64>>());  // needs .transposed()
    gemm(c, tile.first_cols<24>(), tile.first_cols<24>());  // a multiple of 16 columns
    gemm(a<Accumulator<264>>(), tile, a<View<bfloat16, 264, 64>>());  // up to 256
    gemm(a<Accumulator<32>>(), tile, tile);  // a column for each row of b

    Tma<float, 1, 8, 8> flat;  // from 2 to 5 dimensions
    Tma<float, 2, 512, 8> tall;  // at most 256 rows
    Tma<float, 2, 8, 7>::Tile odd;  // a multiple of 32 bytes
    a<Tiles>().load(a<Tiles::Tile>(), {0, 0}, done);  // such as tile.view()
    a<Tiles>().load(a<View<float16, 64, 64>>(), {0, 0}, done);  // a Tma does not convert
    a<Tiles>().store({0, 0}, tile);  // is an input
    a<Tma<bfloat16, 2, 64, 64>>().add({0, 0}, tile);  // an output of float32
    rows_of(a<RaggedTma<float, 2, 8, 32>>(), Range{}).load(tile, {0, 0}, done);  // a Tma does not convert

    Pipeline<Tiles::Tile, 0> none;  // at least one stage
    PipelineProducer producer(a<Pipeline<Tiles::Tile, 2>>());
    producer.push(a<Tma<const bfloat16, 2, 32, 64>>(), {0, 0});  // the Tma's Rows and Cols
    producer.push(a<Tiles>(), {0, 0, 0});  // one index for each dimension
    producer.push(in, {0, 0});  // push takes a Tma
    producer.push(a<Tma<const bfloat16, 2, 64, 64, 4>>(), {0, 0});  // needs a MultistagePipeline
    a<PipelineProducer<Pipeline<Tiles, 2>>>().push(a<Tiles>(), {0, 0});  // stages must be tiles
    a<PipelineProducer<MultistagePipeline<Tiles::Tile, 2>>>().push(a<Tiles>(), {0, 0});  // all the block's warps
    PipelineConsumer<Pipeline<Tiles::Tile, 3>, 2> second(a<Pipeline<Tiles::Tile, 3>>());  // a multiple of its consumers' Step
    WarpRoles<5> five;  // from 1 to 4 consumer warpgroups

    using Staged = StagedOutput<bfloat16, 2, 32, 1>;
    DirectOutput<double, 2, 64, false>::write(a<Global<double, 2>>(), {0, 0}, c, a<Absent>(), 0);  // at most 32 bits
    DirectOutput<bfloat16, 2, 64, false>::write(out, {0, 0}, convert<bfloat16>(c), a<Absent>(), 0);  // converts itself
    Staged::write(a<Staged::Tensor>(), {0, 0}, c, a<Staged::Shared>(), 0);  // of its own Cols
  }
};

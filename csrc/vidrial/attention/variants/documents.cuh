// The Documents policy: a query sees only the keys of its own document. Unlike packed sequences,
// documents leave rows and columns where they are, so they combine with a mask and with lengths.
#pragma once

#include <vidrial/attention/tile_iterator.cuh>
#include <vidrial/core/gemm.cuh>
#include <vidrial/core/global.cuh>

namespace vidrial::attention {

struct NoDocuments {
  static VIDRIAL_FN NoDocuments assemble() { return {}; }

  VIDRIAL_FN Range narrow(Range cols, int /*batch*/, Range /*rows*/, int /*shift*/) const {
    return cols;
  }
  VIDRIAL_FN Absent seen_by_all(const Work&, int /*shift*/) const { return {}; }
  template <class Scores>
  VIDRIAL_FN void hide_others(Scores&, Absent, const Work&, Step, int /*shift*/) const {}
};

// A row's diagonal is at the column row + shift.
template <bool RowsAreKeys>
struct Documents {
  const Global<const int, 3>& bounds;  // (batch, key): the begin and the end of its document

  static VIDRIAL_FN Documents assemble(const Global<const int, 3>& bounds) { return {bounds}; }

  // To those that one of these rows sees.
  VIDRIAL_FN Range narrow(Range cols, int batch, Range rows, int shift) const {
    const int end = max(cols.begin, min(cols.end, seen_by(batch, rows.end - 1, shift).end));
    return {min(max(cols.begin, seen_by(batch, rows.begin, shift).begin), max(0, end - 1)), end};
  }

  VIDRIAL_FN Range seen_by_all(const Work& work, int shift) const {
    return {uniform(seen_by(work.batch, work.row + mma_rows - 1, shift).begin),
            uniform(seen_by(work.batch, work.row, shift).end)};
  }

  // Only a tile on the edge of a document pays for this.
  template <class P>
  VIDRIAL_FN void hide_others(Fragment<float, P>& scores, Range common, const Work& work, Step step,
                              int shift) const {
    const auto seen = [&](int row) { return seen_by(work.batch, work.row + row, shift); };
    if (step.col() + P::cols > common.end) [[unlikely]] {
      fill_from_column(scores, -infinity, [&](int row) { return seen(row).end - step.col(); });
    }
    if (step.col() < common.begin) [[unlikely]] {
      fill_to_column(scores, -infinity, [&](int row) { return seen(row).begin - step.col(); });
    }
  }

 private:
  // Neither end falls as the row grows. A query before the first key is in no document.
  VIDRIAL_FN Range seen_by(int batch, int row, int shift) const {
    const int key = RowsAreKeys ? row : row + shift, to_cols = RowsAreKeys ? shift : 0;
    if (key < 0) return {0, 0};
    const auto own = bounds.matrix(batch).from(min(key, bounds.size(1) - 1));
    return {own[{0, 0}] + to_cols, own[{0, 1}] + to_cols};
  }
};

}  // namespace vidrial::attention

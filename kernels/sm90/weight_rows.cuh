// The rows of B behind a tile's columns: two halves, which in a gated tile may be its gate rows and its up rows.
#pragma once
#include "formats/scales.cuh"
#include "params/product.cuh"
#include "schedule/tile.cuh"

template <class Shape>
struct WeightRows {
    static constexpr int HALF = 128;
    int first, gap = 0;  // the second half starts `gap` rows after the first one's end
    int live[2];

    DEVICE WeightRows(const Params& params, const Tile& tile) : first(tile.n0) {
        const Activation& activation = params.activation;
        live[0] = params.tiling.n - first, live[1] = live[0] - HALF;
        if (!Shape::GATED || !activation.apart) return;
        const int hidden = tile.n0 / 2;
        first = hidden + activation.run.quotient(hidden) * activation.run.value, gap = activation.run.value - HALF;
        live[0] = live[1] = activation.width - hidden;
    }

    // As the bias counts them, where a tensor of up rows follows the gate's.
    DEVICE int of_column(int column) const { return first + column + (Shape::GATED && column >= HALF ? gap : 0); }
    DEVICE int existing(const Params& params, int column) const {
        return smaller(of_column(column), params.tiling.n - 1);
    }

    static DEVICE bool is_in_up_tensor(const Params& params, int column) {
        return Shape::GATED && !Shape::Format::FP4 && column >= HALF && params.activation.has_up_tensor;
    }
    DEVICE int in_tensor(const Params& params, int column) const {
        return of_column(column) - (is_in_up_tensor(params, column) ? params.activation.width : 0);
    }

    // Past the last row, those of one that exists.
    DEVICE const char* scales(const Params& params, int group, int column) const {
        const Activation& activation = params.activation;
        const int rows = Shape::GATED && activation.has_up_tensor ? activation.width : params.tiling.n;
        return scale_row(params.b_scales, group, smaller(in_tensor(params, column), rows - 1)) +
               (is_in_up_tensor(params, column) ? activation.up_scales_offset : 0);
    }
};

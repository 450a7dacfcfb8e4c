// From an expert's gate and up values to its hidden ones. src/cpu/moe.rs does the same.
#pragma once
#include "formats/quad.cuh"
#include "params/activation.cuh"
#include "quantize/formats.cuh"

DEVICE float swiglu(const Activation& activation, float gate, float up) {
    constexpr float LOG2_E = 1.44269504f;
    gate = smaller_or_nan(gate, activation.limit);
    up = -smaller_or_nan(-smaller_or_nan(up, activation.limit), activation.limit);
    return gate * rough_inverse(1 + rough_power_of_two(-LOG2_E * activation.alpha * gate)) * (up + activation.beta);
}

// A whole warp finishes 128 columns of up to ROWS rows at a time, which hide each other's latency. A lane has four
// columns.
struct HiddenStore {
    const Activation& activation;
    const View& hidden;
    int count;            // of this lane's columns and those after them
    char *codes, *scale;  // in the first of the next rows
    const char* weight;

    DEVICE HiddenStore(const Activation& activation, const View& hidden, int row, int column)
        : activation(activation),
          hidden(hidden),
          count(activation.width - column),
          codes(quad_address(hidden, {0, row, column})) {
        scale = activation.scales.row(0, row) + scale_offset(activation.scales, block_of(column));
        weight = quad_address(activation.row_weights, {0, 0, row});
    }

    DEVICE void skip(int rows) {
        codes += rows * hidden.row_stride, scale += rows * activation.scales.row_stride;
        weight += rows * activation.row_weights.column_stride;
    }

    // The rows follow each other, and the first `live` of them exist.
    template <int ROWS>
    DEVICE void operator()(const float4 (&gates)[ROWS], const float4 (&ups)[ROWS], int live) const {
        float4 quads[ROWS];
#pragma unroll
        for (int r = 0; r < ROWS; ++r) {
            const float4 g = gates[r], u = ups[r];
            quads[r] = {swiglu(activation, g.x, u.x), swiglu(activation, g.y, u.y), swiglu(activation, g.z, u.z),
                        swiglu(activation, g.w, u.w)};
        }
        if (activation.row_weights.base) weigh(quads, live);
        if (hidden.dtype == E4M3) return quantize(quads, live);
#pragma unroll
        for (int r = 0; r < ROWS; ++r) {
            View row = hidden;
            row.base = codes + r * hidden.row_stride;
            if (r < live && count > 0) store_quad(row, {0, 0, 0, count}, activation.vector, quads[r]);
        }
    }

   private:
    DEVICE int block_of(int column) const { return column >> (activation.scale_block == 128 ? 7 : 5); }

    template <int ROWS>
    DEVICE void weigh(float4 (&quads)[ROWS], int live) const {
        const View& weights = activation.row_weights;
#pragma unroll
        for (int r = 0; r < ROWS; ++r) {
            const float share = r < live ? load_float(weights.dtype, weight + r * weights.column_stride) : 0;
            quads[r] = {quads[r].x * share, quads[r].y * share, quads[r].z * share, quads[r].w * share};
        }
    }

    template <int ROWS>
    DEVICE void quantize(const float4 (&quads)[ROWS], int live) const {
        u32 largest[ROWS], words[ROWS];
        float scales[ROWS];
#pragma unroll
        for (int r = 0; r < ROWS; ++r) {
            const auto bits = [&](int i, float value) { return __float_as_uint(value) & (i < count ? 0x7FFFFFFF : 0); };
            largest[r] =
                max(max(bits(0, quads[r].x), bits(1, quads[r].y)), max(bits(2, quads[r].z), bits(3, quads[r].w)));
        }
        if (activation.scale_block == 128) {
#pragma unroll
            for (u32& most : largest) most = __reduce_max_sync(ALL_LANES, most);
        } else {
#pragma unroll
            for (int i = 0; i < 3 * ROWS; ++i)
                largest[i % ROWS] =
                    max(largest[i % ROWS], __shfl_xor_sync(ALL_LANES, largest[i % ROWS], 1 << i / ROWS));
        }
#pragma unroll
        for (int r = 0; r < ROWS; ++r) {
            scales[r] = block_scale(E4M3, activation.power_of_two, largest[r]);
            words[r] = quad_to_e4m3(quads[r], inverse_of_normal(scales[r]));
        }
        const int rows = count > 0 ? live : 0, scale_rows = 4 * lane_index() & (activation.scale_block - 1) ? 0 : rows;
        if (activation.vector && activation.scales.dtype == FP32) {
#pragma unroll
            for (int r = 0; r < ROWS; ++r) {
                store_word_if(r < rows, codes + r * hidden.row_stride, words[r]);
                store_word_if(r < scale_rows, scale + r * activation.scales.row_stride, __float_as_uint(scales[r]));
            }
            return;
        }
#pragma unroll
        for (int r = 0; r < ROWS; ++r) {
            char* to = codes + r * hidden.row_stride;
            if (r < rows && activation.vector) *(u32*)to = words[r];
#pragma unroll 1
            for (int i = 0; r < rows && !activation.vector && i < smaller(count, 4); ++i, to += hidden.column_stride)
                *to = words[r] >> 8 * i;
            const int block = block_of(activation.width - count);
            if (r < scale_rows)
                store_scale_at(activation.scales.dtype, scale + r * activation.scales.row_stride, block,
                               count <= activation.scale_block, scales[r]);
        }
    }
};

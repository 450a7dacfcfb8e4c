// From gate and up values to its hidden ones. src/cpu/moe.rs does the same.
#pragma once
#include "formats/quad.cuh"
#include "params/activation.cuh"
#include "quantize/formats.cuh"

DEVICE bool has_gate(const Activation& activation) { return activation.kind != RELU2; }

DEVICE float rough_sigmoid(float factor, float value) {
    constexpr float LOG2_E = 1.44269504f;
    return rough_inverse(1 + rough_power_of_two(-LOG2_E * factor * value));
}

// The share below a value, to 3e-6 of itself even in the far tail, and in few registers. The polynomial is a fit of
// what the tail's logarithm has beyond that of the density.
DEVICE float normal_distribution(float value) {
    constexpr float TERMS[] = {1.04357757f,  -2.05008199f, 1.52447632f, -0.452982282f,
                               0.762757657f, 1.41942109f,  -3.06140571f};
    const float t = rough_inverse(fmaf(fabsf(value), 0.3f, 1));
    float rest = -0.185758309f;
#pragma unroll
    for (const float term : TERMS) rest = fmaf(rest, t, term);
    const float tail = __fmul_rn(t, rough_power_of_two(fmaf(-0.721347520f * value, value, rest)));
    return value < 0 ? tail : 1 - tail;
}

DEVICE float squared_relu(float value) { return larger_or_nan(value, 0) * larger_or_nan(value, 0); }

// Calls use(function), so that the choice of function lies outside the caller's loop. The function takes a gate value
// and an up value, or reads only the first. A product before a sum is rounded by name, so that all kernels agree.
template <class Use>
DEVICE void with_activation(const Activation& activation, Use use) {
    const float &limit = activation.limit, &alpha = activation.alpha, &beta = activation.beta;
    const auto held = [&](float value) { return smaller_or_nan(value, limit); };
    const auto times_up = [&](auto of_gate) {
        use([&](float gate, float up) { return of_gate(gate) * (beta - held(-held(up))); });
    };
    const auto silu = [&](float gate) { return gate * rough_sigmoid(alpha, gate); };
    const auto softly_held = [](float value, float most) { return most * tanhf(value * rough_inverse(most)); };
    if (activation.kind == SILU && __float_as_uint(limit) == INFINITY_BITS && beta == 0) {
        use([&](float gate, float up) { return silu(gate) * up; });
    } else if (activation.kind == SILU) {
        times_up([&](float gate) { return silu(held(gate)); });
    } else if (activation.kind == SILU_THEN_CLAMP) {
        times_up([&](float gate) { return held(silu(gate)); });
    } else if (activation.kind == GELU) {
        times_up([&](float gate) { return held(gate) * normal_distribution(held(gate)); });
    } else if (activation.kind == GELU_TANH) {
        times_up([&](float gate) {
            gate = held(gate);
            return gate * rough_sigmoid(1.59576912f, gate * fmaf(gate * gate, 0.044715f, 1));
        });
    } else if (activation.kind == SITU) {
        use([&](float gate, float up) {
            return softly_held(gate, alpha) * rough_sigmoid(1, gate) * (beta ? softly_held(up, beta) : up);
        });
    } else {
        use([](float value, float) { return squared_relu(value); });
    }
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

    DEVICE void move_right() {
        const int column = activation.width - count;
        count -= 128, codes += 128 * hidden.column_stride;
        scale +=
            scale_offset(activation.scales, block_of(column + 128)) - scale_offset(activation.scales, block_of(column));
    }

    DEVICE void skip(int rows) {
        codes += rows * hidden.row_stride, scale += rows * activation.scales.row_stride;
        weight += rows * activation.row_weights.column_stride;
    }

    // The rows follow each other, and the first `live` of them exist.
    template <int ROWS>
    DEVICE void operator()(const float4 (&gates)[ROWS], const float4 (&ups)[ROWS], int live) const {
        float4 quads[ROWS];
        with_activation(activation, [&](auto function) {
#pragma unroll
            for (int r = 0; r < ROWS; ++r) {
                const float4 g = gates[r], u = ups[r];
                quads[r] = {function(g.x, u.x), function(g.y, u.y), function(g.z, u.z), function(g.w, u.w)};
            }
        });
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

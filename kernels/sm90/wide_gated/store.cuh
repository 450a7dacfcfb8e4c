// Turns a warp's 16 rows of a wide gated tile into hidden values, in the accumulator's own registers, and stores them.
// A piece has 32 gate values and then their 32 up values. The hidden ones take the place of the first.
#pragma once
#include "epilogue/epilogue.cuh"
#include "moe/activation.cuh"
#include "ptx/wgmma.cuh"
#include "sm90/wide_gated/shape.cuh"

template <class Shape>
struct WideGatedStore {
    // The padding spreads a staged row's banks, and passes its largest value to the other half of a halved tile.
    static constexpr int PITCH = 128 + 16, BYTES = Shape::CONSUMER_WARPS * 16 * PITCH;
    static constexpr bool IS_LARGE = true, TAKES_C = false;
    const Params& params;
    const Tile& tile;
    float* const sums;
    const int warp;
    // Each warpgroup then has one piece of the first 64 rows, where it would have its second.
    const bool is_halved;
    const int lane = rematerialized_lane(), top = 16 * (is_halved ? warp % 4 : warp), rows = uniform(tile.rows) - top;
    int left = tile.n0 >> has_gate(params.activation);  // the tile's first hidden column

    static DEVICE void init_barriers(const Params&) {}

    DEVICE void run() {
        if (rows <= 0 || left >= params.activation.width) return;
        if (!params.epilogue.is_identity) apply_epilogue(params.epilogue, *this);
        with_activation(params.activation, [&](auto function) { activate(function); });
        store();
        if (has_gate(params.activation) || (left += 128) >= params.activation.width) return;
        // Without a gate, the up values' place has hidden values of its own.
        for_each_hidden([&](float& value, int) { value = squared_relu((&value)[32]); });
        store();
    }

    // These two make it a fragment for the epilogue.
    template <class Change>
    DEVICE void for_each(Change change) {
#pragma unroll
        for (int i = 0; i < 128; ++i) change(sums[i]);
    }

    DEVICE void apply(const View& view, Term term) {
        const WeightRows<Shape> weights(params, tile);
#pragma unroll
        for (int run = 0; run < 4; ++run) {
            const int first = weights.of_column(run % 2 * 128 + column_of(run / 2)), live = params.tiling.n - first;
            const char* from = quad_address(view, {tile.group, 0, first + in_piece(0)});
#pragma unroll
            for (int i = 32 * run; i < 32 * run + 32; i += 4, from += 8 * view.column_stride) {
                const bool exists = in_piece(i) < live;
                const auto load = [&](const char* at) {
                    const u32 bits = load_word_or_half(exists && view.dtype == FP32, exists && view.dtype != FP32, at);
                    return view.dtype == FP32 ? __uint_as_float(bits) : widen_16bit(view.dtype, bits);
                };
                const float values[] = {load(from), load(from + view.column_stride)};
#pragma unroll
                for (int j = 0; j < 4; ++j) apply_term(sums[i + j], term, values[j % 2]);
                pin<4>(sums + i);
            }
        }
    }

   private:
    DEVICE int column_of(int piece) const { return 64 * (is_halved ? warp / 4 : piece); }
    DEVICE int in_piece(int i) const { return i % 32 / 4 * 8 + lane % 4 * 2 + i % 2; }
    DEVICE int live_columns(int piece) const {
        return is_halved && piece == 0 ? 0 : params.activation.width - left - column_of(piece);
    }
    DEVICE int own_row(int half) const { return lane / 4 + 8 * half; }
    DEVICE char* output(int row, int column) const {
        return quad_address(params.epilogue.d, {0, tile.m0 + top + row, left + column});
    }
    DEVICE u32 staged(int of_warp, int row) const {
        return shared_base() + params.pipeline.scratch_offset + (16 * of_warp + row) * PITCH;
    }

    // Calls visit(value, its index in the accumulator).
    template <class Visit>
    DEVICE void for_each_hidden(Visit visit) const {
#pragma unroll
        for (int i = 0; i < 64; ++i) visit(sums[i + i / 32 * 32], i + i / 32 * 32);
    }

    template <class Function>
    DEVICE void activate(Function function) const {
#pragma unroll
        for (int piece = 0; piece < 2; ++piece)
            if (piece == 1 || !is_halved)
#pragma unroll
                for (int i = 64 * piece; i < 64 * piece + 32; ++i)
                    sums[i] = function(sums[i], sums[i + 32]), pin<1>(sums + i);
    }

    DEVICE void store() const {
        const View& weights = params.activation.row_weights;
        if (weights.base) {
            const auto share = [&](int half) {
                return load_float(weights, 0, tile.m0 + top + smaller(own_row(half), rows - 1));
            };
            const float shares[] = {share(0), share(1)};
            for_each_hidden([&](float& value, int i) { value *= shares[i / 2 % 2]; });
        }
        const ElementType type = params.epilogue.d.dtype;
        type == E4M3 ? store_codes() : type == FP32 ? store_floats() : store_16bit(type);
    }

    DEVICE void store_codes() const {
        const Activation& activation = params.activation;
        const int live[] = {live_columns(0), live_columns(1)};
        if (smaller(live[0], live[1]) < 64)
            for_each_hidden([&](float& value, int i) { value = i % 32 / 4 * 8 < live[i / 64] ? value : 0; });
        float largest[2] = {}, inverses[2];
        for_each_hidden(
            [&](float value, int i) { largest[i / 2 % 2] = larger_or_nan(largest[i / 2 % 2], fabsf(value)); });
#pragma unroll
        for (int i = 0; i < 4; ++i)
            largest[i % 2] = larger_or_nan(largest[i % 2], __shfl_xor_sync(ALL_LANES, largest[i % 2], 1 + i / 2));
        if (is_halved) meet_other_half(largest);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const float scale = block_scale(E4M3, activation.power_of_two, magnitude_bits(largest[half]));
            inverses[half] = inverse_of_normal(scale);
            if (lane % 4 == 0 && own_row(half) < rows && column_of(0) == 0)
                store_scale(activation.scales, 0, tile.m0 + top + own_row(half), left / 128,
                            left + 128 >= activation.width, scale);
        }
        for_each_hidden([&](float, int i) {
            const float inverse = inverses[i / 2 % 2];
            if (i % 2 == 0)
                store_shared_half(staged(warp, own_row(i / 2 % 2)) + i / 64 * 64 + in_piece(i),
                                  pack_e4m3(sums[i] * inverse, sums[i + 1] * inverse));
        });
        const int piece = lane % 8 / 4, column = lane % 4 * 16;
        copy_out(column < live_columns(piece), column_of(piece) + column);
    }

    DEVICE void meet_other_half(float (&largest)[2]) const {
        if (lane % 4 == 0) store_shared2(staged(warp, lane / 4) + 128, largest[0], largest[1]);
        sync_warps(1 + warp % 4, 2);
        const float2 other = load_shared2(staged(warp ^ 4, lane / 4) + 128);
        sync_warps(1 + warp % 4, 2);
        largest[0] = larger_or_nan(largest[0], other.x), largest[1] = larger_or_nan(largest[1], other.y);
    }

    DEVICE void store_16bit(ElementType type) const {
#pragma unroll
        for (int piece = 0; piece < 2; ++piece) {
#pragma unroll
            for (int i = 64 * piece; i < 64 * piece + 32; i += 8) {
                const auto pair = [&](int j) { return pack_16bit(type, sums[i + 2 * j], sums[i + 2 * j + 1]); };
                store_matrices(staged(warp, lane % 16) + i % 32 * 4 + lane / 16 * 16, pair(0), pair(1), pair(2),
                               pair(3));
            }
            copy_out(lane % 8 * 8 < live_columns(piece), column_of(piece) + lane % 8 * 8);
        }
    }

    DEVICE void store_floats() const {
        char* const to[] = {output(own_row(0), lane % 4 * 2), output(own_row(1), lane % 4 * 2)};
        // Stores of pairs would put the sums into their products' register banks.
        for_each_hidden([&](float value, int i) {
            const int half = i / 2 % 2, column = i % 32 / 4 * 8;
            store_word_if(own_row(half) < rows && column < live_columns(i / 64),
                          to[half] + (column_of(i / 64) + column + i % 2) * sizeof(float), __float_as_uint(value));
        });
    }

    // Eight lanes take a staged row, each 16 bytes of it.
    DEVICE void copy_out(bool is_live, int column) const {
        char* to = output(lane / 8, column);
        __syncwarp();
#pragma unroll
        for (int row = lane / 8, i = 0; i < 4; ++i, row += 4, to += 4 * params.epilogue.d.row_stride) {
            const int4 words = load_shared_words(staged(warp, row) + lane % 8 * 16);
            if (is_live && row < rows) *(int4*)to = words;
        }
        __syncwarp();
    }
};

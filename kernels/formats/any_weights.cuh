// Reads weights of any format and strides from memory, with the bits of src/cpu/decoder.rs. It is for kernels that are
// compiled once for all formats.
#pragma once
#include "formats/codes.cuh"
#include "formats/gguf.cuh"
#include "formats/quad.cuh"
#include "quantize/formats.cuh"
// Written by the build from the table of formats: with_decoder(format, visit).
#include "decoders.cuh"

// Sixteen weights of a row, from a multiple of 16. Those past `count`, which is at least 1, are zeros.
struct WeightRun {
    const StoredWeights& weights;
    int batch, row, first, count;
    float values[16];

    DEVICE void load() {
        with_decoder(weights.format, [&]<class Type>() {
            if constexpr (Type::IS_GGUF)
                load_block<Type>();
            else
                load_codes(Type{});
        });
        if (weights.scales.base) scale();
    }

   private:
    template <class Type>
    DEVICE void load_block() {
        const u8* start = (const u8*)weights.data.row(batch, row) + i64(first / Type::VALUES) * Type::BYTES;
        const int run = first % Type::VALUES / 16;
#pragma unroll
        for (int lane = 0; lane < 4; ++lane) {
            const BlockBytes<2 - Type::BYTES % 2> block{start, lane, (const u8*)IQ2_GRID.points};
            const float2 factors = Type::factors(block, run);
            const u32 codes = Type::codes(block, run);
#pragma unroll
            for (int i = 0; i < 4; ++i)
                values[i / 2 * 8 + 2 * lane + i % 2] =
                    fmaf(raised_byte(codes, i) - (BYTE_BASE + Type::BIAS), factors.x, factors.y);
        }
    }

    // Past the row's end, it repeats the last.
    template <int IN_ELEMENT, class Element, class Value>
    DEVICE void load_elements(int stored_row, Value value) {
        const i64 stride = weights.data.column_stride;
        const char* from = weights.data.row(batch, stored_row) + first / IN_ELEMENT * stride;
#pragma unroll
        for (int i = 0; i < 16; i += IN_ELEMENT) {
            const u32 element = *(const Element*)from;
            from += i + IN_ELEMENT < count ? stride : 0;
#pragma unroll
            for (int j = 0; j < IN_ELEMENT; ++j) values[i + j] = value(element, j);
        }
    }

    DEVICE void load_codes(E4m3Codes) {
        load_elements<1, u8>(row, [](u32 code, int) { return widen_fp16(e4m3_pair_to_fp16(code)); });
    }

    DEVICE void load_codes(Int8Codes) {
        if (!weights.is_signed) return load_words<8>();
        load_elements<1, signed char>(row, [](int code, int) { return code; });
    }

    DEVICE void load_codes(Int4Codes) {
        if (!weights.words_have_rows) return load_words<4>();
        const int zero = zero_point<4>();
        load_elements<1, u32>(row / 8, [&](u32 word, int) { return code_of_row<4>(weights, word, row) - zero; });
    }

    DEVICE void load_codes(Nvfp4Codes) {
        load_elements<2, u8>(row, [](u32 two, int i) { return widen_e2m1(two >> 4 * i); });
    }

    DEVICE void load_codes(Mxfp4Codes) {
        if (weights.data.dtype != REPACKED_E2M1) return load_codes(Nvfp4Codes{});
        const u8* bytes = (const u8*)weights.data.row(batch, row) + first / 32 * 16;
        const int half = first / 16 % 2;
#pragma unroll
        for (int i = 0; i < 16; ++i)
            values[i] =
                widen_e2m1(bytes[i / 4 * 4 + 2 * half + i % 4 / 2] >> i % 2 * 4 & 7 | bytes[i] >> (4 - 4 * half) & 8);
    }

    template <int BITS>
    DEVICE void load_words() {
        const int zero = zero_point<BITS>();
        load_elements<32 / BITS, u32>(row,
                                      [&](u32 word, int i) { return int(word >> BITS * i & (1 << BITS) - 1) - zero; });
    }

    template <int BITS>
    DEVICE int zero_point() const {
        if (!weights.zero_points.base) return 1 << (BITS - 1);
        const QuadPlace at = {batch, row / (32 / BITS), int(weights.block_k.quotient(first))};
        return zero_point_in<BITS>(weights, *(const u32*)quad_address(weights.zero_points, at), row);
    }

    DEVICE void scale() {
        const View &scales = weights.scales, &global = weights.global_scales;
        const int scale_row = weights.block_rows.quotient(row), block = weights.block_k.quotient(first);
        float factor = scales.dtype == E4M3
                           ? Nvfp4Codes::widen(E4M3, *(const u8*)quad_address(scales, {batch, scale_row, block}))
                           : load_scale(scales, batch, scale_row, block);
        if (global.base) factor *= load_float(global.dtype, quad_address(global, {batch, 0, row}));
#pragma unroll
        for (int i = 0; i < 16; ++i) values[i] = i < count ? values[i] * factor : 0;
    }
};

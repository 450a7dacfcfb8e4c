// Stores a warp's slab of 16 rows x 128 columns in E4M3, with the bits that quantize/quantize_output.cuh would give.
#pragma once
#include "epilogue/slab.cuh"
#include "ptx/bf16.cuh"
#include "quantize/formats.cuh"

struct E4m3Slab {
    static constexpr int WIDTH = 128, BLOCKS = WIDTH / 32;
    const SlabStore<WIDTH>& slab;
    const Params& params;
    const Corner corner;
    const int lane = rematerialized_lane();
    // In BF16. The even ones are in the lane's upper row, and each eight in one block.
    u32 pairs[WIDTH / 4];

    DEVICE void take(const float* sums, int index) {
#pragma unroll
        for (int i = 0; i < WIDTH / 4; ++i)
            pairs[i] = pack_bf16(sums[index * WIDTH / 2 + 2 * i], sums[index * WIDTH / 2 + 2 * i + 1]);
    }
    DEVICE void take(const u32* rounded, int index) {
#pragma unroll
        for (int i = 0; i < WIDTH / 4; ++i) pairs[i] = rounded[index * WIDTH / 4 + i];
    }

    DEVICE void store(const TensorMap& map) const {
        // Lane c of a quad sees to block c.
        const u32 largest = trade(trade(largest_in(0), largest_in(1), 1), trade(largest_in(2), largest_in(3), 1), 2);
        const float upper = scale_for(largest << 16), lower = scale_for(largest & 0xFFFF0000);
        const u32 own_inverses = pack_bf16(rough_inverse(upper), rough_inverse(lower));
        const u32 first = slab.staging + swizzled_chunk(lane / 4, 0) + lane % 4 * 2;
        store_scales(upper, lower);
        slab.wait_until_free();
#pragma unroll
        for (int block = 0; block < BLOCKS; ++block) {
            const u32 inverses = __shfl_sync(ALL_LANES, own_inverses, block, 4);
#pragma unroll
            for (int i = 8 * block; i < 8 * block + 8; ++i) {
                const u32 scaled = times_bf16(pairs[i], i % 2 ? high_twice(inverses) : low_twice(inverses));
                store_shared_half((first ^ i / 4 * 16) + i / 2 % 2 * 8 + i % 2 * 8 * WIDTH,
                                  pack_e4m3(__uint_as_float(scaled << 16), __uint_as_float(scaled & 0xFFFF0000)));
            }
        }
        slab.template by_tma<1>(map, params, corner);
    }

   private:
    // It takes no branch, so that its latency hides among the codes.
    DEVICE void store_scales(float upper, float lower) const {
        const OutputScales& scales = params.output_scales;
        const int row = corner.row + lane / 4, block = corner.column / 32 + lane % 4;
        char* to = output_scale_address(scales, corner.batch, row, block);
        const i64 down = 8 * (scales.are_tiled ? 4 * scales.view.column_stride : scales.view.row_stride);
        // The spare bytes of a row's last word are cleared.
        const bool exists = 32 * block < params.tiling.n,
                   is_stored = scales.view.dtype == UE8M0X4 ? corner.column < params.tiling.n : exists;
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            const u32 bits = exists ? __float_as_uint(i ? lower : upper) : 0;
            const bool is_live = is_stored && row + 8 * i < params.tiling.m;
            store_word_if(is_live && scales.view.dtype == FP32, to + i * down, bits);
            store_byte_if(is_live && scales.view.dtype != FP32, to + i * down, bits >> 23);
        }
    }

    // The magnitudes of the upper row and of the lower.
    DEVICE u32 largest_in(int block) const {
        const auto of_row = [&](const u32* own) {
            return larger_magnitudes(larger_magnitudes(own[0], own[2]), larger_magnitudes(own[4], own[6]));
        };
        const u32 upper = of_row(pairs + 8 * block), lower = of_row(pairs + 8 * block + 1);
        return larger_magnitudes(__byte_perm(upper, lower, 0x5410), __byte_perm(upper, lower, 0x7632));
    }

    DEVICE u32 trade(u32 low, u32 high, int distance) const {
        return larger_magnitudes(lane & distance ? high : low,
                                 __shfl_xor_sync(ALL_LANES, lane & distance ? low : high, distance));
    }

    DEVICE float scale_for(u32 largest) const {
        return block_scale(E4M3, true,
                           max(largest & 0x7FFFFFFF, __float_as_uint(params.output_scales.least_magnitude)));
    }

    // Of BF16 pairs, with any sign. A NaN wins.
    static DEVICE u32 larger_magnitudes(u32 first, u32 second) {
        asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(first) : "r"(second));
        return first;
    }
};

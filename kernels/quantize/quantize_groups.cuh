// The quantiser for groups along K, each of which starts a block of its own. A piece of work is one block of 32 rows,
// which stays in registers. Blocks are numbered as in a restaged operand, so some belong to no group.
#pragma once
#include "formats/quad.cuh"
#include "quantize/formats.cuh"
#include "staging/k_groups.cuh"

DEVICE void quantize_groups(const GroupCast& params) {
    constexpr int ROWS = 32, SHARERS = AUXILIARY_THREADS / ROWS, OWN = BLOCK_K / SHARERS;
    __shared__ u32 largest[ROWS];
    const Cast& cast = params.cast;
    const int own_row = params.cast.rows_are_near ? threadIdx.x % ROWS : threadIdx.x / SHARERS;
    const int first = params.cast.rows_are_near ? threadIdx.x / ROWS : threadIdx.x % SHARERS;
    wait_for_prior_kernel();
    KGroupCursor cursor{params.along_k};
    for (u32 index = blockIdx.x; index < cast.work; index += gridDim.x) {
        u32 row_tile = index;
        const int block = cast.per_row.take_from(row_tile), row = ROWS * row_tile + own_row;
        const KGroup group = cursor.from_block(block);
        if (!group.blocks) break;
        if (block < group.place) continue;
        const int offset = (block - group.place) * BLOCK_K + first, left = row < cast.rows ? group.size - offset : 0;
        const QuadPlace at = {0, row, group.begin + offset};
        if (threadIdx.x < ROWS) largest[threadIdx.x] = 0;
        __syncthreads();

        float values[OWN];
        u32 most = 0;
#pragma unroll
        for (int i = 0; i < OWN; ++i) {
            const char* from = quad_address(cast.values, at) + i * SHARERS * cast.values.column_stride;
            values[i] = i * SHARERS < left ? load_float(cast.values.dtype, from) : 0;
            most = max(most, magnitude_bits(values[i]));
        }
        atomicMax(largest + own_row, most);
        __syncthreads();

        const float scale = block_scale(cast, largest[own_row]), inverse = inverse_of_normal(scale);
        char* to = quad_address(cast.data, at);
#pragma unroll
        for (int i = 0; i < OWN; ++i, to += SHARERS * cast.data.column_stride)
            if (i * SHARERS < left) *to = pack_e4m3(values[i] * inverse, 0);
        if (first == 0 && left > 0)
            store_scale(cast.scales, 0, row, group.first_scale + block - group.place, false, scale);
        __syncthreads();
    }
    finish_async_copies();
}

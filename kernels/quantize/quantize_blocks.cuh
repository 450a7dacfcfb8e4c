// The quantiser for any block size and any strides. It reads a tile twice: for its blocks' scales, then for the codes.
// A tile is one block tall and `tile_columns` wide, which is one block or several small ones.
#pragma once
#include "formats/quad.cuh"
#include "quantize/formats.cuh"

// A thread takes two neighbouring columns at a time, since two FP4 codes share a byte. Calls visit(place, values).
template <class Visit>
DEVICE void for_each_pair(const Cast& cast, int batch, int top, int left, Visit visit) {
    const int across = AUXILIARY_THREADS >> cast.row_threads_log2;
    const int bottom = smaller(top + cast.block_rows.value, cast.rows),
              right = smaller(left + cast.tile_columns, cast.columns);
    for (int column = left + 2 * (threadIdx.x & (across - 1)); column < right; column += 2 * across)
#pragma unroll 4
        for (int row = top + threadIdx.x / across; row < bottom; row += 1 << cast.row_threads_log2) {
            const QuadPlace at = {batch, row, column, smaller(right - column, 2)};
            visit(at, load_quad(cast.values, at, false));
        }
}

DEVICE void quantize_blocks(const Cast& cast) {
    wait_for_prior_kernel();
    __shared__ u32 largest[2 * AUXILIARY_THREADS];
    for (u32 index = blockIdx.x; index < cast.work; index += gridDim.x) {
        u32 tile_column = index, tile_row = cast.per_row.take_from(tile_column);
        const int batch = cast.per_batch.take_from(tile_row), top = tile_row * cast.block_rows.value;
        const int left = tile_column * cast.tile_columns;
        largest[threadIdx.x] = largest[threadIdx.x + AUXILIARY_THREADS] = 0;
        __syncthreads();

        // All of a thread's first columns lie in one block, and so do all of its second ones.
        u32 mine[2] = {}, block[2] = {};
        for_each_pair(cast, batch, top, left, [&](QuadPlace at, float4 values) {
            mine[0] = max(mine[0], magnitude_bits(values.x)), mine[1] = max(mine[1], magnitude_bits(values.y));
            block[0] = cast.block_columns.quotient(at.column - left);
            if (at.count > 1) block[1] = cast.block_columns.quotient(at.column + 1 - left);
        });
        if (mine[0]) atomicMax(largest + block[0], mine[0]);
        if (mine[1]) atomicMax(largest + block[1], mine[1]);
        __syncthreads();

        const float first = __frcp_rn(block_scale(cast, largest[block[0]])),
                    second = __frcp_rn(block_scale(cast, largest[block[1]]));
        for_each_pair(cast, batch, top, left, [&](QuadPlace at, float4 values) {
            char* row = cast.data.row(batch, at.row);
            if (cast.data.dtype == E2M1)
                return void(row[at.column / 2] = e2m1_code(values.x * first) | e2m1_code(values.y * second) << 4);
            const u16 codes = pack_e4m3(values.x * first, values.y * second);
            row[at.column * cast.data.column_stride] = codes;
            if (at.count > 1) row[(at.column + 1) * cast.data.column_stride] = codes >> 8;
        });
        const int first_block = cast.block_columns.quotient(left),
                  last_block = cast.block_columns.quotient(cast.columns - 1);
        for (int i = threadIdx.x; i < cast.block_columns.quotient(cast.tile_columns) && first_block + i <= last_block;
             i += AUXILIARY_THREADS)
            store_scale(cast.scales, batch, tile_row, first_block + i, first_block + i == last_block,
                        block_scale(cast, largest[i]));
        __syncthreads();
    }
}

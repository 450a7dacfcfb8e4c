// Copies E4M3 operands into workspace with K contiguous, the only way in which wgmma takes them. Each group along K
// gets whole K blocks there, filled up with zeros.
#pragma once
#include "staging/group_maps.cuh"

// Sixteen bytes, of which those from `count` on are zero.
DEVICE uint4 gather(const char* from, i64 stride, int count) {
    u64 low = 0, high = 0;
#pragma unroll 1
    for (int i = smaller(count, 16) - 1; i >= 0; --i)
        high = high << 8 | low >> 56, low = low << 8 | u8(from[i * stride]);
    return {u32(low), u32(low >> 32), u32(high), u32(high >> 32)};
}

// Four runs, `step` apart, of which those from `runs_left` on are zero.
DEVICE void gather_four(uint4 (&runs)[4], const char* from, i64 step, i64 stride, int runs_left, int count) {
    const bool is_aligned = stride == 1 && count >= 16 && (u64(from) | step) % 16 == 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) runs[i] = is_aligned && i < runs_left ? *(const uint4*)(from + i * step) : uint4{};
    if (is_aligned) return;
#pragma unroll
    for (int i = 0; i < 4; ++i) runs[i] = gather(from + i * step, stride, i < runs_left ? count : 0);
}

// Byte `index` of each.
DEVICE u32 byte_column(u32 first, u32 second, u32 third, u32 fourth, int index) {
    return __byte_perm(__byte_perm(first, second, 0x40 + 0x11 * index), __byte_perm(third, fourth, 0x40 + 0x11 * index),
                       0x5410);
}

// A thread ends with 16 bytes of the rows thread / 8 + 32 i. `from` starts at the tile.
DEVICE void read_tile(uint4 (&runs)[4], const View& from, int rows, int depth) {
    const int across = threadIdx.x % 8, down = threadIdx.x / 8;
    if (from.row_stride != 1)
        return gather_four(runs, from.row(0, down) + 16 * across * from.column_stride, 32 * from.row_stride,
                           from.column_stride, (rows - down + 31) / 32, depth - 16 * across);
    // Each run of 16 rows has its own order of columns, which keeps both passes free of bank conflicts.
    __shared__ __align__(16) u32 turned[BLOCK_K][32];
    gather_four(runs, from.base + 16 * across + 4 * down * from.column_stride, from.column_stride, 1, depth - 4 * down,
                rows - 16 * across);
    __syncthreads();
#pragma unroll
    for (int row = 0; row < 16; ++row) {
        const auto word = [&](int i) {
            return row < 4 ? runs[i].x : row < 8 ? runs[i].y : row < 12 ? runs[i].z : runs[i].w;
        };
        turned[16 * across + row][down ^ 4 * across] = byte_column(word(0), word(1), word(2), word(3), row % 4);
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 4; ++i) runs[i] = *(const uint4*)&turned[down + 32 * i][4 * (across ^ (down / 16 + 2 * i))];
}

// Zeroes the run's first bytes, which are another group's.
DEVICE void clear_lead(uint4& run, int bytes) {
    const auto kept = [&](int word) { return u32(~0ull << 8 * clamped(bytes - 4 * word, 4)); };
    run = {run.x & kept(0), run.y & kept(1), run.z & kept(2), run.w & kept(3)};
}

DEVICE void restage(const Restage& params, const Maps& maps) {
    constexpr u32 NANS = 0x7F7F7F7F;
    wait_for_prior_kernel();
    const bool has_groups = params.along_k.groups.kind != UNGROUPED, is_a = blockIdx.x < params.a.blocks;
    if (has_groups && threadIdx.x < 32) describe_groups(params, maps);
    const RestagedOperand& operand = is_a ? params.a : params.b;
    KGroupCursor cursor{params.along_k};
    for (u32 index = blockIdx.x - (is_a ? 0 : params.a.blocks); index < operand.work; index += operand.blocks) {
        u32 row_tile = index, block = operand.row_tiles.take_from(row_tile);
        const int batch = params.k_blocks.take_from(block), top = row_tile * BLOCK_K;
        const KGroup group = has_groups ? cursor.from_block(block) : KGroup{.size = params.along_k.k, .blocks = 1};
        if (!group.blocks) break;
        if (block < group.place || stays_in_place(params, operand, group)) continue;
        const int offset = (block - group.place) * BLOCK_K - group.lead;
        View from = operand.from;
        from.base = start_of(operand, group);
        if (operand.by_groups) from.row_stride = group.size, from.column_stride = 1;
        from.base = from.row(batch, top) + offset * from.column_stride;
        uint4 runs[4];
        read_tile(runs, from, operand.rows - top, group.size - offset);
#pragma unroll
        for (uint4& run : runs) {
            if (offset < 0) clear_lead(run, -offset - 16 * (threadIdx.x % 8));
            if (group.lacks_scales) run = {NANS, NANS, NANS, NANS};
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const int row = top + threadIdx.x / 8 + 32 * i;
            if (row < operand.rows) ((uint4*)operand.to.row(batch, row))[8 * block + threadIdx.x % 8] = runs[i];
        }
    }
    finish_async_copies();
}

// Turns heads in MXFP4 into E4M3 with one scale each, for the tuned kernel. It flags any that this does not keep
// exactly.
#pragma once
#include "formats/fp4.cuh"
#include "formats/quad.cuh"
#include "params/indexer.cuh"

// Of an exponent from 0, so that no factor leaves FP32's range where the logit does not.
constexpr int FARTHEST_TOP = 40;

// The lanes of a head's blocks follow each other. It returns whether this one's is inexact.
DEVICE bool fold_block(const FoldFp4& params, u32 index) {
    const bool exists = index < params.work;
    u32 block = index, head = params.blocks_in_head.take_from(block);
    const int row = params.heads.take_from(head);
    const QuadPlace at = {0, row, int(head)};
    const uint4 codes = exists ? ((const uint4*)quad_address(params.codes, at))[block] : uint4{};
    const int own = exists ? u8(quad_address(params.scales, at)[block]) : 0;
    const bool counts = (codes.x | codes.y | codes.z | codes.w) & 0x77777777 || own == 255;
    int top = counts ? own : -1;
    top = max(top, __shfl_xor_sync(ALL_LANES, top, 1));
    if (params.blocks_in_head.value > 2) top = max(top, __shfl_xor_sync(ALL_LANES, top, 2));
    if (top < 0) top = 127;
    if (!exists) return false;
    const Fp4Tables tables = Fp4Tables::lowered_by(clamped(top - own, FOLDED_RANGE));
    uint4 first, second;
    tables.expand(codes.x, first.x, first.y), tables.expand(codes.y, first.z, first.w);
    tables.expand(codes.z, second.x, second.y), tables.expand(codes.w, second.z, second.w);
    uint4* to = (uint4*)quad_address(params.folded, at) + 2 * block;
    to[0] = first, to[1] = second;
    if (block == 0)
        *(float*)quad_address(params.products, at) =
            FoldedScales::scale_of(top) * (params.factors.base ? load_float(params.factors, row, head) : 1);
    return counts && (top - own > FOLDED_RANGE || abs(top - 127) > FARTHEST_TOP);
}

DEVICE void fold_fp4(const FoldFp4& params) {
    wait_for_prior_kernel();
    let_next_kernel_start();
    bool is_inexact = false;
    for (u32 first = blockIdx.x * AUXILIARY_THREADS; first < params.work; first += gridDim.x * AUXILIARY_THREADS)
        is_inexact |= fold_block(params, first + threadIdx.x);
    const int flag = __syncthreads_or(is_inexact);
    for (int i = blockIdx.x + threadIdx.x * gridDim.x; i < FOLD_FLAGS; i += AUXILIARY_THREADS * gridDim.x)
        ((int*)params.flags)[i] = flag;
}

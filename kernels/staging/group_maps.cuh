// Tells the product where each E4M3 group along K lies. On Hopper a group gets tensor maps of its own, so that one
// which TMA can address is read in place.
#pragma once
#include "params/staging.cuh"
#include "ptx/thread.cuh"
#include "sm90/maps.cuh"
#include "staging/k_groups.cuh"

DEVICE char* start_of(const RestagedOperand& operand, const KGroup& group) {
    return operand.from.base + group.begin * (operand.by_groups ? operand.rows : operand.from.column_stride);
}

DEVICE bool stays_in_place(const Restage& params, const RestagedOperand& operand, const KGroup& group) {
    return params.group_maps && operand.by_groups && group.size > 0 && !group.lacks_scales &&
           (u64(start_of(operand, group)) | group.size) % 16 == 0;
}

// `whole` describes the restaged operands. Each of four lanes adapts one of its maps.
DEVICE void write_maps(const Restage& params, const InputMaps& whole, int index, const KGroup& group) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    const int lane = lane_index();
    if (lane >= 4) return;
    const RestagedOperand& operand = lane < 2 ? params.a : params.b;
    TensorMap& map = ((TensorMap*)params.group_maps)[4 * index + lane];
    map = ((const TensorMap*)&whole)[lane];
    if (stays_in_place(params, operand, group))
        redirect_map(map, start_of(operand, group), group.size, group.size);
    else
        redirect_map(map, operand.to.base + group.place * BLOCK_K, larger(group.blocks, 1) * BLOCK_K,
                     operand.to.row_stride);
#endif
}

DEVICE void describe_groups(const Restage& params, const InputMaps& whole) {
    KGroupCursor cursor{params.along_k};
    for (int index = blockIdx.x; index < params.along_k.groups.count; index += gridDim.x) {
        const KGroup group = cursor.of_group(index);
        if (lane_index() == 0) ((int2*)params.runs)[index] = {group.first_scale, group.blocks};
        if (params.group_maps) write_maps(params, whole, index, group);
    }
}

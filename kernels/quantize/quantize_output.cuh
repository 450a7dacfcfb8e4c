// From a product's sums in workspace to its E4M3 output, with a power of two for each 32 of a row.
#pragma once
#include "formats/stochastic.cuh"
#include "ptx/warp.cuh"
#include "quantize/run.cuh"

// E4M3's subnormals have the step of the binade above them.
DEVICE float stochastic_e4m3(float value, int column) {
    const float lift = fabsf(value) < 0x1p-6f ? 0x1p-6f : 0;
    return copysignf(rounded_stochastically<3>(__fadd_rn(fabsf(value), lift), column) - lift, value);
}

// `work` counts runs, and `per_row` is even. It returns how many of this one's values were clamped.
template <ElementType TYPE>
DEVICE u32 quantize_output_run(const OutputCast& params, u32 index) {
    const Cast& cast = params.cast;
    const bool exists = index < cast.work;
    u32 row = cast.per_row.take_from(index), clamped = 0, largest = 0;
    const int batch = cast.per_batch.take_from(row), column = RUN_LENGTH * index,
              count = exists ? cast.columns - column : 0;
    Run<TYPE> sums;
    sums.load_if(count > 0, cast.values.row(batch, row), index);
    float values[RUN_LENGTH];
#pragma unroll
    for (int i = 0; i < RUN_LENGTH; ++i) {
        values[i] = i < count ? sums.value(i) : 0;
        if (fabsf(values[i]) > params.bound) values[i] = copysignf(params.bound, values[i]), ++clamped;
        largest = max(largest, magnitude_bits(values[i]));
    }
    const float scale = block_scale(cast, max(largest, __shfl_xor_sync(ALL_LANES, largest, 1))),
                inverse = inverse_of_normal(scale);
    if (count <= 0) return 0;
    u32 words[4];
#pragma unroll
    for (int i = 0; i < RUN_LENGTH; i += 4) {
        const auto scaled = [&](int j) {
            const float value = __fmul_rn(values[j], inverse);
            return TYPE == FP32 ? stochastic_e4m3(value, column + j) : value;
        };
        words[i / 4] = quad_to_e4m3({scaled(i), scaled(i + 1), scaled(i + 2), scaled(i + 3)}, 1);
    }
    char* to = quad_address(cast.data, {batch, int(row), column});
    if (params.stores_runs && count >= RUN_LENGTH) {
        *(uint4*)to = {words[0], words[1], words[2], words[3]};
    } else {
#pragma unroll
        for (int i = 0; i < RUN_LENGTH; ++i, to += cast.data.column_stride)
            if (i < count) *to = words[i / 4] >> i % 4 * 8;
    }
    if (index % 2 == 0)
        store_scale_at(params.scales.view.dtype, output_scale_address(params.scales, batch, row, index / 2), index / 2,
                       count <= 32, scale);
    return clamped;
}

// Sums in FP32 are rounded stochastically.
DEVICE void quantize_output(const OutputCast& params) {
    const Cast& cast = params.cast;
    wait_for_prior_kernel();
    let_next_kernel_start();
    u32 clamped = 0;
    for (u32 first = blockIdx.x * AUXILIARY_THREADS; first < cast.work; first += gridDim.x * AUXILIARY_THREADS)
        clamped += cast.values.dtype == FP32 ? quantize_output_run<FP32>(params, first + threadIdx.x)
                                             : quantize_output_run<BF16>(params, first + threadIdx.x);
    if (params.count && (clamped = warp_sum(clamped)) && lane_index() == 0) atomicAdd((u32*)params.count, clamped);
}

DEVICE void zero_count(const OutputCast& params) {
    wait_for_prior_kernel();
    let_next_kernel_start();
    *(u32*)params.count = 0;
}

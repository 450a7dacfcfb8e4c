// ferrogemm: block-scaled FP8, FP4 and 16-bit matrix products for LLM engines. Generated from src/ffi by `make generate`.
//
// Structs.   Zero a struct, set struct_size to its sizeof, and fill in what you need: zero means the default.
//            Structs only ever grow at the end, so a program keeps working with later libraries.
// Memory.    The caller owns every tensor and workspace, and keeps them valid until the stream has done the work.
//            A GPU takes its own memory, managed and pinned memory, and that of peers to which it has access.
//            Argument structs and strings are read during the call only.
// Streams.   A stream is a CUstream or cudaStream_t of the GPU's primary context, or of a green context, to whose SMs
//            the call then keeps. NULL is the legacy default stream of the current context, if that is on this GPU,
//            and otherwise of the primary one. Streams of a context from cuCtxCreate are refused.
//            Any operation may be captured in a CUDA graph. The thread's current CUDA context is left as it was.
// Threads.   Every function may be called from any thread. There is no global setting.
// Errors.    A call that does not return FG_OK has launched and written nothing, and the next call works.
//            FG_DRIVER_ERROR is the exception: some of the call's kernels may be queued, and the fault may last.
// Resets.    After cudaDeviceReset, calls on an older context are refused. Destroy it, and make a new one.
// Forking.   Loading the library touches no GPU. fg_device_count and a CUDA context start the driver.

#ifndef FERROGEMM_H
#define FERROGEMM_H

#include <stdint.h>

// Runs on one GPU, in its primary context, which the CUDA runtime and PyTorch use, or in a green context of that.
#define FG_BACKEND_CUDA 0

// Runs on host memory, and returns when the work is done. It is never chosen for you.
#define FG_BACKEND_CPU 1

// Answers queries as a card of a named model would, and runs nothing. It needs no driver.
#define FG_BACKEND_MODEL 2

// The path that the environment variable FERROGEMM_PATH names (hopper, portable or portable16), or else the card's best.
#define FG_PATH_DEFAULT 0

// The kernels that are tuned for compute capability 9.0.
#define FG_PATH_HOPPER 1

// The kernels for any card since 8.0. One without FP8 instructions takes FG_PATH_PORTABLE16 in their place.
#define FG_PATH_PORTABLE 2

// The same with only the instructions of 8.0, which widens FP8 to 16 bits.
#define FG_PATH_PORTABLE16 3

// The layout is [M]: the group of each row. A row whose id is no group's, such as -1, is dead. Any order gives the
// right result, but each run of equal ids takes its own tiles.
#define FG_LAYOUT_IDS 1

// The layout is [G]: the row where each group ends. A group starts at the furthest end before it, rounded up to the
// alignment; the first starts at 0.
#define FG_LAYOUT_ENDS 2

// The layout is [G + 1]: group g has the rows from the furthest of offsets 0 to g, up to offset g + 1.
#define FG_LAYOUT_OFFSETS 3

// The layout is [G]: the size of each group. They follow each other from 0, and a size below 0 counts as 0.
#define FG_LAYOUT_SIZES 4

// IEEE single precision.
#define FG_F32 1

// bfloat16.
#define FG_BF16 2

// IEEE half precision.
#define FG_F16 3

// 8-bit float with 4 exponent bits, no infinity and a maximum of 448 (float8_e4m3fn).
#define FG_E4M3 4

// A scale byte e that stands for 2^(e - 127); 255 is NaN.
#define FG_UE8M0 5

// A 32-bit word of four FG_UE8M0 scales that follow each other along K, the first in the lowest byte.
// The word is the element: extents and strides count words.
#define FG_UE8M0X4 6

// 32-bit signed integer.
#define FG_I32 7

// 4-bit float with the magnitudes 0, 0.5, 1, 1.5, 2, 3, 4 and 6. Its last axis is contiguous and of even extent.
#define FG_E2M1 8

// 64-bit signed integer. It serves for FG_I32 everywhere but in a signal and in the indexer's schedule.
#define FG_I64 9

// Weights as GGUF's Q8_0: each 32 of a row are an FG_F16 scale and 32 signed bytes. They have no scales tensor.
// Extents and strides still count values, so K and the strides between rows are multiples of 32, and the last is 1.
#define FG_GGUF_Q8_0 10

// The same for GGUF's MXFP4: an FG_UE8M0 scale and 16 bytes, where byte j has the FG_E2M1 codes j and, in its high
// bits, j + 16.
#define FG_GGUF_MXFP4 11

// Elements lie where the strides say.
#define FG_PACKING_PLAIN 0

// For E4M3 in fg_k_grouped_gemm: a group that starts at column k is a row-major matrix of its own, rows * k elements
// in. The tensor states the whole, [rows, K], with the strides {K, 1}.
#define FG_PACKING_BY_GROUPS 1

// FG_E2M1 as fg_repack_fp4 writes it, in version 1 of that format, which every later release will read. The shape, the
// strides and the scales are those of plain weights, and 32 divides K. Each 32 values are four little-endian words.
// Word c has the magnitudes of values 4c + b and 16 + 4c + b in the low three bits of nibbles b and 4 + b, and their
// signs in bits 8b + 7 and 8b + 3, for b from 0 to 3.
#define FG_PACKING_FP4_V1 2

// As FG_PACKING_PLAIN, and says to fg_k_grouped_gemm that the scales' blocks are counted from column 0.
#define FG_PACKING_SCALES_ON_GRID 3

// As FG_PACKING_PLAIN, and says to fg_k_grouped_gemm that each group starts a column of scales.
#define FG_PACKING_SCALES_BY_GROUPS 4

// Launch with programmatic stream serialisation: the kernel sets up while the one before it still runs, and waits
// for that one's results before it uses any input. It changes nothing before Hopper, on the portable16 path, or
// with a driver older than CUDA 12.3.
#define FG_DEPENDENT_LAUNCH 1

// A row's bits do not depend on M, on the other rows or on the SM budget, among calls whose query gives the same
// `path`. For a row-major A, the path does not depend on M either. K is never split, which costs speed where M and N
// are both small.
#define FG_BATCH_INVARIANT 2

// No kernel that may still be running writes b.data, so a dependent launch starts reading it early. It is ignored
// where B has 1x128 scales, is grouped, is summed over batches or goes through workspace.
#define FG_CONSTANT_WEIGHTS 4

// Do not ask the driver whose memory each pointer is, or how far it reaches. A wrong pointer then faults.
#define FG_TRUST_POINTERS 8

// K is never split. That is one part of FG_BATCH_INVARIANT, and changes no other choice of kernel.
#define FG_UNSPLIT_K 16

// Where operations run. Any number of threads may use one at the same time.
typedef struct fg_context fg_context;

// What a call returns. Unless it is FG_OK, fg_last_error says why.
typedef int32_t fg_status;

// Settings that travel with a call.
typedef struct fg_options {
    // FG_DEPENDENT_LAUNCH, FG_BATCH_INVARIANT, FG_CONSTANT_WEIGHTS, FG_TRUST_POINTERS and FG_UNSPLIT_K, joined with |.
    uint32_t flags;
    // The most SMs to occupy; 0 for all.
    uint32_t sm_budget;
    // NULL, or a kernel to force: a name from fg_kernel_name, or fg_plan_info.kernel. For tests and tuning; the
    // catalogue changes between versions.
    const char *kernel;
    // Scratch memory on the context's device, of the size that the operation's query gives, aligned to 16 bytes.
    // It needs no set-up, and is in use until the call's work is done.
    void *workspace;
    // The size of `workspace`.
    uint64_t workspace_bytes;
    // Must be 0.
    uint32_t reserved[8];
} fg_options;

// Describes memory that the caller owns. Extents and strides count logical elements, whatever their size; elements
// smaller than a byte fill it from the low bits up, and rows start on whole bytes. A packing may give the strides
// another meaning.
typedef struct fg_tensor {
    // The element at index 0 of every axis, aligned to its own size. It may be NULL if an extent is 0.
    const void *data;
    // FG_F32, FG_BF16 and so on.
    uint32_t dtype;
    // The axes in use, up to 4. 0, with `data` NULL, means that the tensor is absent.
    uint32_t rank;
    // Each at most 2^30.
    int64_t shape[4];
    // Any sign. 0 repeats an input along that axis; it does not mean "packed".
    int64_t strides[4];
} fg_tensor;

// Data and its scales. A value is its element of `data` times its block's element of `scales`.
typedef struct fg_operand {
    // [rows, K], after an optional batch axis.
    struct fg_tensor data;
    // [ceil(rows / block_rows), ceil(K / block_k)], after the same batch axis, in any strides.
    // FG_F32, FG_BF16, FG_F16, FG_UE8M0 or FG_UE8M0X4. Absent for 16-bit data and for GGUF.
    struct fg_tensor scales;
    // Products take 1 or block_k. 0 is the default: block_k for an FG_E4M3 B of a product not grouped along K, and
    // otherwise 1.
    uint32_t block_rows;
    // Products take 32 or 128, the same for A and B. 0 is the default, 128. FG_E2M1 has 32 by default, and
    // in B always, whatever A has.
    uint32_t block_k;
    // An FG_PACKING_ constant.
    uint32_t packing;
    // Must be 0.
    uint32_t reserved[5];
} fg_operand;

// The arguments of fg_quantize.
typedef struct fg_quantize_args {
    // sizeof(fg_quantize_args).
    uint64_t struct_size;
    // It needs no workspace, and its kernel cannot be forced.
    struct fg_options options;
    // [rows, K], after an optional batch axis: FG_BF16, FG_F16 or FG_F32.
    struct fg_tensor values;
    // FG_E4M3 or FG_E2M1 data of the same shape, and FG_F32, FG_UE8M0 or FG_UE8M0X4 scales. The block may have any
    // size: 1x128, the default, is per token; 128x128 per block; 128x1 per channel. For FG_E2M1 the default is 1x32.
    struct fg_operand output;
    // Unless 0, FG_F32 scales are rounded up to powers of two, as the other types always are.
    uint32_t power_of_two_scales;
    // Must be 0.
    uint32_t reserved;
    // A block's largest magnitude counts as no less than this. DeepGEMM's casts have 1e-4.
    float least_magnitude;
    // Unless 0, that magnitude is multiplied by 1 / 448 or 1 / 6, as torch divides on a GPU. A scale's last bit may differ.
    uint32_t scale_by_reciprocal;
    // Optional: groups along K, as for fg_k_grouped_gemm. Each of the G groups then starts a block, and a column of
    // scales, of its own. The output is FG_E4M3 in 1x128 blocks with no batch axis, and has ceil(K / 128) + G columns of
    // FG_F32 or FG_UE8M0 scales. Columns that no group takes are not written.
    struct fg_tensor layout;
    // With a layout, as for fg_k_grouped_gemm.
    uint32_t layout_kind;
    // Likewise.
    uint32_t alignment;
} fg_quantize_args;

// What a query fills in.
typedef struct fg_plan_info {
    // Set it to sizeof(fg_plan_info) before the call.
    uint64_t struct_size;
    // What fg_options.workspace must hold.
    uint64_t workspace_bytes;
    // The cost model's estimate; 0 where it has none.
    double estimated_microseconds;
    // 1 if the call takes a slower kernel, or more of them, than it would with other types or layouts. `text` says why.
    uint32_t slow;
    // Always 0.
    uint32_t reserved;
    // "hopper", "portable", "portable16", "cpu", or "none" when the output is empty.
    char path[16];
    // The kernel and its settings. Those of a product are in the form that forces them.
    char kernel[128];
    // The plan in words.
    char text[1024];
} fg_plan_info;

// The arguments of fg_dequantize.
typedef struct fg_dequantize_args {
    // sizeof(fg_dequantize_args).
    uint64_t struct_size;
    // As for fg_quantize.
    struct fg_options options;
    // As the output of fg_quantize. The scales may also be FG_BF16 or FG_F16.
    struct fg_operand input;
    // The output, of the data's shape: FG_BF16, FG_F16 or FG_F32.
    struct fg_tensor values;
} fg_dequantize_args;

// The arguments of fg_convert_scales.
typedef struct fg_convert_scales_args {
    // sizeof(fg_convert_scales_args).
    uint64_t struct_size;
    // As for fg_quantize.
    struct fg_options options;
    // [rows, blocks], after an optional batch axis, of any type that scales can have.
    struct fg_tensor input;
    // FG_F32, FG_UE8M0 or FG_UE8M0X4, in any strides. The spare bytes of a row's last word are zeroed.
    struct fg_tensor output;
    // Row i of the output is row i / repeat_rows of the input. 0 counts as 1.
    uint32_t repeat_rows;
    // Must be 0.
    uint32_t reserved;
} fg_convert_scales_args;

// The arguments of fg_context_create.
typedef struct fg_context_args {
    // sizeof(fg_context_args).
    uint64_t struct_size;
    // An FG_BACKEND_ constant.
    uint32_t backend;
    // FG_BACKEND_CUDA: the GPU's ordinal.
    uint32_t device;
    // FG_BACKEND_CPU: the most threads that a call uses; 0 for one on each core.
    uint32_t threads;
    // FG_BACKEND_CUDA and FG_BACKEND_MODEL: an FG_PATH_ constant.
    uint32_t path;
    // FG_BACKEND_MODEL: "a100", "rtx3090", "l40s", "rtx4090", "h100", "h200", "b200", "rtx5090", "rtxpro6000" or "spark".
    const char *model;
} fg_context_args;

// What fg_context_describe and fg_device_describe fill in.
typedef struct fg_context_info {
    // Set it to sizeof(fg_context_info) before the call.
    uint64_t struct_size;
    // 10 x major + minor; 0 for the CPU.
    uint32_t compute_capability;
    // 0 for the CPU.
    uint32_t sm_count;
    // Its kernels: "hopper", "portable", "portable16", "cpu", or "none" for a card that is not supported.
    char path[16];
    // The card's name, or "CPU".
    char name[128];
} fg_context_info;

// The arguments of fg_gemm. Each tensor may have a batch axis in front. An input without one, or with one of
// extent 1, serves every batch of `d`.
typedef struct fg_gemm_args {
    // sizeof(fg_gemm_args).
    uint64_t struct_size;
    // Workspace is needed only for FG_E4M3 that is not contiguous along K, and for `sum_batches`.
    struct fg_options options;
    // [M, K]: FG_E4M3 with scales, FG_BF16 or FG_F16.
    struct fg_operand a;
    // [N, K], of the same type. With FG_E4M3 in A it may be FG_E2M1, and with FG_BF16 either GGUF type.
    struct fg_operand b;
    // The output: [M, N], FG_BF16, FG_F16 or FG_F32. It may share no memory with an input, except as `c`.
    struct fg_tensor d;
    // Optional: [M, N], of any type that `d` can have. It may be exactly `d`.
    struct fg_tensor c;
    // Optional: [N], of any type that `d` can have.
    struct fg_tensor bias;
    // Optional: each head of `d` and `c` has this many columns of the product, then `head_gap` that are not written,
    // and then `head_right` more. All three are multiples of 8, and multiples of 64 are fastest.
    uint32_t head_left;
    // See `head_left`.
    uint32_t head_gap;
    // See `head_left`.
    uint32_t head_right;
    // Unless 0, `d` has no batch axis and gets the sum over those of `a` and `b`, which are 16-bit.
    uint32_t sum_batches;
} fg_gemm_args;

// The arguments of fg_grouped_gemm.
typedef struct fg_grouped_gemm_args {
    // sizeof(fg_grouped_gemm_args).
    uint64_t struct_size;
    // As for fg_gemm.
    struct fg_options options;
    // [M, K].
    struct fg_operand a;
    // [G, N, K], with G at most 16384.
    struct fg_operand b;
    // The output: [M, N].
    struct fg_tensor d;
    // FG_I32 or FG_I64, on the context's device. Ends and offsets are clamped to [0, M].
    struct fg_tensor layout;
    // An FG_LAYOUT_ constant.
    uint32_t layout_kind;
    // Of the groups' first rows; 0 is the default, 128. Offsets and sizes have none. With ids, UINT32_MAX makes
    // `zero_padding` reach every dead row.
    uint32_t alignment;
    // Unless 0, dead rows that share an aligned block with a live row are zeroed.
    uint32_t zero_padding;
    // The rows of a typical group, or 0. It only guides the choice of kernel.
    uint32_t expected_rows;
    // Optional: [G, N], added to each live row of its group.
    struct fg_tensor bias;
} fg_grouped_gemm_args;

// The arguments of fg_masked_gemm.
typedef struct fg_masked_gemm_args {
    // sizeof(fg_masked_gemm_args).
    uint64_t struct_size;
    // As for fg_gemm.
    struct fg_options options;
    // [G, capacity, K].
    struct fg_operand a;
    // [G, N, K], with G at most 16384.
    struct fg_operand b;
    // The output: [G, capacity, N].
    struct fg_tensor d;
    // [G], FG_I32 or FG_I64, on the context's device. They are clamped to [0, capacity].
    struct fg_tensor counts;
    // A typical count, or 0. It only guides the choice of kernel.
    uint32_t expected_rows;
    // Must be 0.
    uint32_t reserved;
    // Optional: G * ceil(capacity / 64) or more FG_I32 side by side, for a kernel that consumes D while this one runs.
    // Entry g * ceil(capacity / 64) + i grows by N in all, with release order, as the live rows from 64 i to 64 i + 63
    // of group g reach memory. If none of them is live it stays as it is. The caller zeroes it beforehand.
    struct fg_tensor signal;
} fg_masked_gemm_args;

// The arguments of fg_indexer_logits.
typedef struct fg_indexer_logits_args {
    // sizeof(fg_indexer_logits_args).
    uint64_t struct_size;
    // Settings for this call.
    struct fg_options options;
    // [S, H, D], FG_E4M3, with H up to 64 and D 32, 64 or 128.
    struct fg_tensor queries;
    // [keys, D], FG_E4M3.
    struct fg_tensor keys;
    // [keys], FG_F32.
    struct fg_tensor key_scales;
    // [S, H], FG_F32, FG_BF16 or FG_F16.
    struct fg_tensor weights;
    // Optional: [S], FG_I32 or FG_I64, the first key of each query's window. The default is 0.
    struct fg_tensor starts;
    // [S], FG_I32 or FG_I64: the key after each window.
    struct fg_tensor ends;
    // The output: [S, width], FG_F32, FG_BF16 or FG_F16.
    struct fg_tensor logits;
    // Unless 0, key j goes in column j - starts[i], and not in column j.
    uint32_t compressed;
    // Unless 0, columns outside the window get -infinity. Otherwise they are not written.
    uint32_t fill;
} fg_indexer_logits_args;

// The arguments of fg_paged_indexer_logits.
typedef struct fg_paged_indexer_logits_args {
    // sizeof(fg_paged_indexer_logits_args).
    uint64_t struct_size;
    // Settings for this call.
    struct fg_options options;
    // [B, T, H, D]: T queries for each request.
    struct fg_tensor queries;
    // [pages, P, D], with P a multiple of 16.
    struct fg_tensor keys;
    // [pages, P]. They may lie between the pages of `keys`.
    struct fg_tensor key_scales;
    // [B, T, H].
    struct fg_tensor weights;
    // [B, T], FG_I32 or FG_I64: each query sees the keys before this one.
    struct fg_tensor lengths;
    // [B, pages of a request], FG_I32 or FG_I64. A page that does not exist gives logits of 0.
    struct fg_tensor page_table;
    // Optional, from fg_indexer_schedule. It balances requests of different lengths; whatever it holds, the logits
    // are the same.
    struct fg_tensor schedule;
    // The output: [B, T, width].
    struct fg_tensor logits;
    // As for fg_indexer_logits.
    uint32_t fill;
    // Must be 0.
    uint32_t reserved;
} fg_paged_indexer_logits_args;

// The arguments of fg_indexer_schedule.
typedef struct fg_indexer_schedule_args {
    // sizeof(fg_indexer_schedule_args).
    uint64_t struct_size;
    // Settings for this call.
    struct fg_options options;
    // [B, T], FG_I32 or FG_I64.
    struct fg_tensor lengths;
    // The output: [parts + 1, 2], FG_I32. Take a part for each SM.
    struct fg_tensor schedule;
} fg_indexer_schedule_args;

// The arguments of fg_k_grouped_gemm.
typedef struct fg_k_grouped_gemm_args {
    // sizeof(fg_k_grouped_gemm_args).
    uint64_t struct_size;
    // FG_E4M3 needs workspace.
    struct fg_options options;
    // [M, K], where K covers all the groups. FG_E4M3 has 1x128 scales, in one of two layouts:
    // - By groups, as fg_quantize writes them when it gets the layout: each group takes ceil(size / 128) columns, one
    //   group after the other. FG_PACKING_SCALES_BY_GROUPS and FG_PACKING_BY_GROUPS say so, and so does any count of
    //   columns but ceil(K / 128).
    // - On the grid, as in any other product. FG_PACKING_SCALES_ON_GRID on both operands says so, and so do
    //   ceil(K / 128) columns that would not be enough by groups.
    //
    // Where nothing says which, the two must agree, as they do when 128 divides the sizes. A group for which they do
    // not, or whose scales run out, makes a CPU context refuse the call. A GPU, which alone sees the layout, gives that
    // group NaN.
    struct fg_operand a;
    // [N, K], likewise.
    struct fg_operand b;
    // The output: [G, M, N], with G at most 16384.
    struct fg_tensor d;
    // Optional, as for fg_gemm.
    struct fg_tensor c;
    // FG_I32 or FG_I64, on the context's device. It counts columns, and is clamped to [0, K].
    struct fg_tensor layout;
    // FG_LAYOUT_SIZES, FG_LAYOUT_ENDS or FG_LAYOUT_OFFSETS.
    uint32_t layout_kind;
    // Of the groups' first columns, for FG_LAYOUT_ENDS; 0 is the default, 128.
    uint32_t alignment;
} fg_k_grouped_gemm_args;

// The arguments of fg_linear.
typedef struct fg_linear_args {
    // sizeof(fg_linear_args).
    uint64_t struct_size;
    // Settings for this call.
    struct fg_options options;
    // [M, K], after an optional batch axis: FG_BF16, FG_F16 or FG_F32. With 16-bit weights it has their type, and is
    // not quantised. With GGUF weights it is rounded to FG_BF16.
    struct fg_tensor a;
    // As for fg_gemm. On a GPU, FG_E4M3 must be contiguous along K.
    struct fg_operand b;
    // As for fg_gemm.
    struct fg_tensor d;
    // As for fg_gemm.
    struct fg_tensor c;
    // As for fg_gemm.
    struct fg_tensor bias;
    // The values of a row of A that share a scale. 0 is as many as in B, or 128 if B is FG_E2M1, which also takes 32.
    uint32_t block_k;
    // Unless 0, those scales are rounded up to powers of two.
    uint32_t power_of_two_scales;
} fg_linear_args;

// An expert's activation: g * sigmoid(alpha * g) * (u + beta), where g = min(gate, limit) and u is up clamped to
// [-limit, limit]. All zeros give silu(gate) * up. For gpt-oss it is {1, 7, 1.702, 1}.
typedef struct fg_swiglu {
    // Gate and up rows take turns in runs of this many, gate first. With 0, all gate rows come first.
    uint32_t interleave;
    // 0 for none.
    float limit;
    // 0 counts as 1.
    float alpha;
    // Added to up.
    float beta;
    // Must be 0.
    uint32_t reserved[4];
} fg_swiglu;

// The arguments of fg_moe. T is the tokens, E the experts here, H the model's width and I an expert's.
typedef struct fg_moe_args {
    // sizeof(fg_moe_args).
    uint64_t struct_size;
    // Settings for this call.
    struct fg_options options;
    // [T, H]: FG_BF16, FG_F16 or FG_F32, or FG_E4M3 with scales. With 16-bit weights it has their type. With GGUF
    // weights it is rounded to FG_BF16, and so is the activation.
    struct fg_operand tokens;
    // As for fg_moe_route.
    struct fg_tensor ids;
    // [T, top_k]: what each choice counts for.
    struct fg_tensor weights;
    // [E, 2I, H], in any format of B.
    struct fg_operand gate_up;
    // [E, H, I], in any format of B.
    struct fg_operand down;
    // The output: [T, H].
    struct fg_tensor output;
    // Optional: [E, 2I].
    struct fg_tensor gate_up_bias;
    // Optional: [E, H].
    struct fg_tensor down_bias;
    // Optional, as for fg_moe_route.
    struct fg_tensor expert_map;
    // Between the two products.
    struct fg_swiglu activation;
    // As for fg_linear, for what the layer quantises: the activation, and tokens that have no scales.
    uint32_t block_k;
    // As for fg_linear.
    uint32_t power_of_two_scales;
    // Unless 0, the weights multiply the activation before it is quantised, and not the expert's result. There is then
    // no down_bias.
    uint32_t weights_before_down;
    // Must be 0.
    uint32_t reserved;
} fg_moe_args;

// The arguments of fg_moe_route.
typedef struct fg_moe_route_args {
    // sizeof(fg_moe_route_args).
    uint64_t struct_size;
    // Settings for this call.
    struct fg_options options;
    // [T, top_k], FG_I32 or FG_I64. A choice that is no expert here, such as -1, is skipped.
    struct fg_tensor ids;
    // Optional, FG_I32 or FG_I64: for each id, the expert here or any other value. Ids past its end are skipped.
    struct fg_tensor expert_map;
    // Optional: [T, top_k], only to be sorted into row_weights.
    struct fg_tensor weights;
    // An output, [E + 1] of FG_I32 or FG_I64: where each expert's rows start, and the last one's end.
    struct fg_tensor offsets;
    // An output, [T * top_k] of FG_I32 or FG_I64: each row's token, or -1.
    struct fg_tensor sources;
    // An output, [T, top_k] of FG_I32 or FG_I64: each choice's row, or -1.
    struct fg_tensor places;
    // An output that comes with weights, [T * top_k]: each row's weight, or 0.
    struct fg_tensor row_weights;
} fg_moe_route_args;

// The arguments of fg_moe_gate_up.
typedef struct fg_moe_gate_up_args {
    // sizeof(fg_moe_gate_up_args).
    uint64_t struct_size;
    // Settings for this call.
    struct fg_options options;
    // [T, H], as A of a product.
    struct fg_operand tokens;
    // [E, 2I, H].
    struct fg_operand gate_up;
    // [E + 1], as FG_LAYOUT_OFFSETS.
    struct fg_tensor offsets;
    // The output, [R, I]: 16-bit, or FG_E4M3 with 1x128 or 1x32 scales. Rows outside the experts' are not written.
    struct fg_operand hidden;
    // Optional, [R] of FG_I32 or FG_I64: each row's token; one that does not exist reads as zeros. Without it, row i is token i.
    struct fg_tensor sources;
    // Optional: [E, 2I].
    struct fg_tensor gate_up_bias;
    // Optional, [R]: multiplies the activation.
    struct fg_tensor row_weights;
    // Between the product and the quantising.
    struct fg_swiglu activation;
    // As for fg_quantize.
    uint32_t power_of_two_scales;
    // Must be 0.
    uint32_t reserved;
} fg_moe_gate_up_args;

// The arguments of fg_moe_combine.
typedef struct fg_moe_combine_args {
    // sizeof(fg_moe_combine_args).
    uint64_t struct_size;
    // Settings for this call.
    struct fg_options options;
    // [R, H].
    struct fg_tensor rows;
    // [T, top_k], FG_I32 or FG_I64: each choice's row. One that does not exist is skipped.
    struct fg_tensor places;
    // Optional, [T, top_k]; all 1 if absent.
    struct fg_tensor weights;
    // The output: [T, H].
    struct fg_tensor output;
} fg_moe_combine_args;

// The arguments of fg_prenorm_gemm.
typedef struct fg_prenorm_gemm_args {
    // sizeof(fg_prenorm_gemm_args).
    uint64_t struct_size;
    // Settings for this call.
    struct fg_options options;
    // [M, K], FG_BF16.
    struct fg_tensor a;
    // [N, K], FG_F32. A is read once for each 32 rows of it.
    struct fg_tensor b;
    // An output: [M, N] or [S, M, N], FG_F32.
    struct fg_tensor d;
    // An output: [M] or [S, M], FG_F32.
    struct fg_tensor square_sums;
} fg_prenorm_gemm_args;

// The arguments of fg_repack_fp4.
typedef struct fg_repack_fp4_args {
    // sizeof(fg_repack_fp4_args).
    uint64_t struct_size;
    // Settings for this call.
    struct fg_options options;
    // [N, K] or [batches, N, K] of plain FG_E2M1. 32 divides K.
    struct fg_tensor input;
    // Shaped as the input, and may be exactly the input.
    struct fg_tensor output;
} fg_repack_fp4_args;

// Success.
#define FG_OK 0

// The arguments break a rule, on any device.
#define FG_INVALID 1

// The arguments make sense, but this library or this device cannot run them.
#define FG_UNSUPPORTED 2

// There is no usable NVIDIA driver, or no GPU.
#define FG_NO_DEVICE 3

// The driver refused a call, perhaps because other work has faulted or has spoilt a capture.
#define FG_DRIVER_ERROR 4

// A bug in this library.
#define FG_INTERNAL_ERROR 5

// fg_options.workspace is missing, or smaller than the operation's query says.
#define FG_NEEDS_WORKSPACE 6

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The message of this thread's latest failed call, or "". It stays valid until the thread's next failure.
const char *fg_last_error(void);

// Gives each block the scale s = largest magnitude / 448, or / 6 for FG_E2M1, but no less than 2^-126; and each value
// the code nearest to value * (1 / s). Ties go to the even code, and FG_E2M1 has no -0.
// A block of zeros gives zeros. A block with a NaN or an infinity gets a NaN scale, so that all of it reads as NaN.
fg_status fg_quantize(const struct fg_context *context, const struct fg_quantize_args *args, void *stream);

// As fg_gemm_query.
fg_status fg_quantize_query(const struct fg_context *context,
                            const struct fg_quantize_args *args,
                            struct fg_plan_info *info);

// Writes each code times its block's scale, multiplied in FP32.
fg_status fg_dequantize(const struct fg_context *context, const struct fg_dequantize_args *args, void *stream);

// Copies scales into another type or layout: it packs, unpacks and transposes. No product here needs that.
// In UE8M0, zero becomes the smallest scale, and any other value that is no power of two becomes NaN.
fg_status fg_convert_scales(const struct fg_context *context, const struct fg_convert_scales_args *args, void *stream);

// The smallest extent from `extent` up whose elements fill a multiple of 16 bytes: the pitch that TMA needs.
// It is -1 unless `extent` is from 0 to 2^62 and `element_bytes` is 1, 2, 4, 8 or 16.
int64_t fg_tma_aligned_size(int64_t extent, uint32_t element_bytes);

// Makes a context, which the caller frees with fg_context_destroy. `*context` is set only on success.
// A card without kernels still gets one: its queries and operations answer FG_UNSUPPORTED.
fg_status fg_context_create(const struct fg_context_args *args, struct fg_context **context);

// Frees a context and unloads its kernels. Its work must have finished, and graphs that captured its calls must
// not run again. NULL is allowed.
void fg_context_destroy(struct fg_context *context);

// Describes the device behind a context.
fg_status fg_context_describe(const struct fg_context *context, struct fg_context_info *info);

// Describes a GPU without making a context on it, which would take some of its memory. This starts the driver.
fg_status fg_device_describe(uint32_t device, struct fg_context_info *info);

// Loads every kernel now. After this, no call allocates device memory or waits for the GPU. Without it, a kernel
// loads on first use, which can wait for running kernels.
fg_status fg_preload(const struct fg_context *context);

// D = A * B^T + bias + C. All of D is written but its head gaps, and nothing else. With K = 0 the product is zero.
// For FG_E4M3, each block of products with one scale is summed by the tensor cores, which may keep only about 13
// bits; those sums are scaled and added in FP32. 16-bit products are summed in FP32 throughout. The result is rounded
// once more to D's type. The same call gives the same bits every time.
//
// A transpose is a swap of strides. The fastest kernels need scales on A for single rows, one of each operand's two
// axes contiguous, and its address and other strides multiples of 16 bytes. Anything else takes a slower kernel, which
// fg_gemm_query reports.
fg_status fg_gemm(const struct fg_context *context, const struct fg_gemm_args *args, void *stream);

// Returns FG_OK if fg_gemm supports these arguments, and fills `info`, unless that is NULL, with the workspace
// size and the plan. The tensors' pointers may be NULL, which counts as aligned.
fg_status fg_gemm_query(const struct fg_context *context, const struct fg_gemm_args *args, struct fg_plan_info *info);

// Multiplies each live row of A by its group's matrix of B, with the types and rounding of fg_gemm. Dead rows of A
// and of its scales may hold any bits, and those of D are not written. The layout is read when the kernel runs, so
// it may change between replays of a graph; no content of it can cause a fault.
fg_status fg_grouped_gemm(const struct fg_context *context, const struct fg_grouped_gemm_args *args, void *stream);

// As fg_gemm_query.
fg_status fg_grouped_gemm_query(const struct fg_context *context,
                                const struct fg_grouped_gemm_args *args,
                                struct fg_plan_info *info);

// Multiplies the first counts[g] rows of A[g] by B[g]. Later rows are dead, as for fg_grouped_gemm.
fg_status fg_masked_gemm(const struct fg_context *context, const struct fg_masked_gemm_args *args, void *stream);

// As fg_gemm_query.
fg_status fg_masked_gemm_query(const struct fg_context *context,
                               const struct fg_masked_gemm_args *args,
                               struct fg_plan_info *info);

// logits[i][j] = key_scales[j] * the sum over h of weights[i][h] * max(0, queries[i][h] . keys[j]), for the keys of query
// i's window. Windows are cut to the keys and to the width, and keys outside them may hold any bits. On a GPU, queries,
// keys and key_scales need a contiguous last axis, and addresses and other strides that are multiples of 16 bytes.
fg_status fg_indexer_logits(const struct fg_context *context,
                            const struct fg_indexer_logits_args *args,
                            void *stream);

// As fg_gemm_query.
fg_status fg_indexer_logits_query(const struct fg_context *context,
                                  const struct fg_indexer_logits_args *args,
                                  struct fg_plan_info *info);

// As fg_indexer_logits, where key j of request b is in slot j % P of page page_table[b][j / P].
fg_status fg_paged_indexer_logits(const struct fg_context *context,
                                  const struct fg_paged_indexer_logits_args *args,
                                  void *stream);

// As fg_gemm_query.
fg_status fg_paged_indexer_logits_query(const struct fg_context *context,
                                        const struct fg_paged_indexer_logits_args *args,
                                        struct fg_plan_info *info);

// Cuts each request's longest length into segments of 256 keys, and shares them out evenly. Row i of the schedule is the
// request and the segment at which part i starts, and the last row is (B, 0). One schedule serves all layers.
fg_status fg_indexer_schedule(const struct fg_context *context,
                              const struct fg_indexer_schedule_args *args,
                              void *stream);

// D[g] = A_g * B_g^T + C[g], where A_g and B_g are group g's columns: the gradients of experts' weights. Groups may have
// any size, 0 included, and columns outside them may hold any bits. The fastest 16-bit kernels need A and B contiguous
// across their rows, as when they are stored [K, M] and [K, N].
fg_status fg_k_grouped_gemm(const struct fg_context *context,
                            const struct fg_k_grouped_gemm_args *args,
                            void *stream);

// As fg_gemm_query.
fg_status fg_k_grouped_gemm_query(const struct fg_context *context,
                                  const struct fg_k_grouped_gemm_args *args,
                                  struct fg_plan_info *info);

// The library's version, such as "0.1.0". The string is static.
const char *fg_version(void);

// Counts the GPUs. This starts the driver, so do not call it before a fork.
fg_status fg_device_count(uint32_t *count);

// The name of a GPU kernel in the catalogue, or NULL past the last one. The string is static.
const char *fg_kernel_name(uint32_t index);

// D = quantise(A) * B^T + bias + C. If both split K alike, the bits are those of fg_quantize to FG_E4M3 and then
// fg_gemm. On a GPU it needs workspace, unless A is used as it is or one kernel does it all.
fg_status fg_linear(const struct fg_context *context, const struct fg_linear_args *args, void *stream);

// As fg_gemm_query.
fg_status fg_linear_query(const struct fg_context *context,
                          const struct fg_linear_args *args,
                          struct fg_plan_info *info);

// Writes each token's weighted sum over its experts of down(swiglu(gate_up(token))), or zeros if it has none. It runs
// fg_quantize, fg_moe_route, fg_moe_gate_up, fg_grouped_gemm and fg_moe_combine. An expert's result is FG_F32, unless
// the output is FG_BF16, and hidden rows are scaled to fit FG_F16 experts, so only the output can overflow. On a GPU it
// needs workspace, and a forced kernel is the first product's.
fg_status fg_moe(const struct fg_context *context, const struct fg_moe_args *args, void *stream);

// As fg_gemm_query.
fg_status fg_moe_query(const struct fg_context *context, const struct fg_moe_args *args, struct fg_plan_info *info);

// Sorts the tokens' choices into rows by expert, with no padding. Within an expert they keep their order.
fg_status fg_moe_route(const struct fg_context *context, const struct fg_moe_route_args *args, void *stream);

// Multiplies each row's token by its expert's gate and up weights, and writes the activation, which is worked out in FP32.
fg_status fg_moe_gate_up(const struct fg_context *context,
                         const struct fg_moe_gate_up_args *args,
                         void *stream);

// As fg_gemm_query. On the hopper path, only a call that it reports as slow needs workspace.
fg_status fg_moe_gate_up_query(const struct fg_context *context,
                               const struct fg_moe_gate_up_args *args,
                               struct fg_plan_info *info);

// Writes each token's weighted sum of its rows, added in FP32 in the order of its choices.
fg_status fg_moe_combine(const struct fg_context *context, const struct fg_moe_combine_args *args, void *stream);

// D = A * B^T with B rounded to TF32, and the sum of squares of each row of A: the step before a hyper-connection's norm.
// With an axis of S splits, each gets the sums over its own run of K, for the caller to add. Runs are whole blocks of
// 64, and the first ceil(K / 64) % S are one block longer.
fg_status fg_prenorm_gemm(const struct fg_context *context,
                          const struct fg_prenorm_gemm_args *args,
                          void *stream);

// As fg_gemm_query.
fg_status fg_prenorm_gemm_query(const struct fg_context *context,
                                const struct fg_prenorm_gemm_args *args,
                                struct fg_plan_info *info);

// Rewrites FP4 weights in a layout that the kernels expand faster. Pass them on with the same scales, and with
// FG_PACKING_FP4_V1. Nothing in the bytes tells the two layouts apart, so store the packing with them.
fg_status fg_repack_fp4(const struct fg_context *context, const struct fg_repack_fp4_args *args, void *stream);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* FERROGEMM_H */

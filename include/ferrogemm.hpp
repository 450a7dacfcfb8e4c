// The C++17 wrapper of ferrogemm.h: ownership, exceptions and builders. The C header says what each argument means.
#pragma once

#include <ferrogemm.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>

namespace ferrogemm {

// A failed call. Unless it is a DriverError, it launched and wrote nothing.
class Error : public std::runtime_error {
   public:
    Error(fg_status status, const char* message) : std::runtime_error(message), status_(status) {}
    fg_status status() const noexcept { return status_; }

   private:
    fg_status status_;
};

template <fg_status STATUS>
struct StatusError : Error {
    explicit StatusError(const char* message) : Error(STATUS, message) {}
};
using InvalidArgumentError = StatusError<FG_INVALID>;
using UnsupportedError = StatusError<FG_UNSUPPORTED>;
using NoDeviceError = StatusError<FG_NO_DEVICE>;
using DriverError = StatusError<FG_DRIVER_ERROR>;
using InternalError = StatusError<FG_INTERNAL_ERROR>;
using WorkspaceError = StatusError<FG_NEEDS_WORKSPACE>;

// Throws for any status but FG_OK.
inline void check(fg_status status) {
    switch (status) {
        case FG_OK:
            return;
        case FG_INVALID:
            throw InvalidArgumentError(fg_last_error());
        case FG_UNSUPPORTED:
            throw UnsupportedError(fg_last_error());
        case FG_NO_DEVICE:
            throw NoDeviceError(fg_last_error());
        case FG_DRIVER_ERROR:
            throw DriverError(fg_last_error());
        case FG_NEEDS_WORKSPACE:
            throw WorkspaceError(fg_last_error());
        default:
            throw InternalError(fg_last_error());
    }
}

// tensor(data, FG_BF16, {m, n}, {pitch, 1})
template <std::size_t RANK>
fg_tensor tensor(const void* data, uint32_t dtype, const int64_t (&shape)[RANK], const int64_t (&strides)[RANK]) {
    static_assert(RANK >= 1 && RANK <= 4, "a tensor has 1 to 4 axes");
    fg_tensor result{data, dtype, RANK, {}, {}};
    for (std::size_t axis = 0; axis < RANK; ++axis) {
        result.shape[axis] = shape[axis];
        result.strides[axis] = strides[axis];
    }
    return result;
}

// Row-major, without gaps.
template <std::size_t RANK>
fg_tensor tensor(const void* data, uint32_t dtype, const int64_t (&shape)[RANK]) {
    int64_t strides[RANK];
    uint64_t step = 1;  // unsigned, so that an overflow is the library's to report
    for (std::size_t axis = RANK; axis-- > 0;) {
        strides[axis] = static_cast<int64_t>(step);
        step *= static_cast<uint64_t>(shape[axis]);
    }
    return tensor(data, dtype, shape, strides);
}

// 16-bit data and GGUF weights have no scales.
inline fg_operand operand(const fg_tensor& data, const fg_tensor& scales = {}, uint32_t block_rows = 0,
                          uint32_t block_k = 0) {
    return {data, scales, block_rows, block_k, FG_PACKING_PLAIN, {}};
}

// D = A * B^T. Set `c`, `bias`, `options` and the rest afterwards as needed.
struct Gemm : fg_gemm_args {
    Gemm(const fg_operand& tokens, const fg_operand& weights, const fg_tensor& output)
        : fg_gemm_args{sizeof(fg_gemm_args), {}, tokens, weights, output, {}, {}, 0, 0, 0, 0} {}
};

// Each row of `tokens` meets its group's matrix of `weights`. `kind` is an FG_LAYOUT_ constant.
struct GroupedGemm : fg_grouped_gemm_args {
    GroupedGemm(const fg_operand& tokens, const fg_operand& weights, const fg_tensor& output, const fg_tensor& rows,
                uint32_t kind)
        : fg_grouped_gemm_args{sizeof(fg_grouped_gemm_args), {}, tokens, weights, output, rows, kind, 0, 0, 0, {}} {}
};

struct MaskedGemm : fg_masked_gemm_args {
    MaskedGemm(const fg_operand& tokens, const fg_operand& weights, const fg_tensor& output, const fg_tensor& live_rows)
        : fg_masked_gemm_args{sizeof(fg_masked_gemm_args), {}, tokens, weights, output, live_rows, 0, 0, {}} {}
};

struct KGroupedGemm : fg_k_grouped_gemm_args {
    KGroupedGemm(const fg_operand& left, const fg_operand& right, const fg_tensor& output, const fg_tensor& columns,
                 uint32_t kind)
        : fg_k_grouped_gemm_args{sizeof(fg_k_grouped_gemm_args), {}, left, right, output, {}, columns, kind, 0} {}
};

// `tokens` are not quantised yet.
struct Linear : fg_linear_args {
    Linear(const fg_tensor& tokens, const fg_operand& weights, const fg_tensor& output)
        : fg_linear_args{sizeof(fg_linear_args), {}, tokens, weights, output, {}, {}, 0, 0} {}
};

struct Moe : fg_moe_args {
    Moe(const fg_operand& input, const fg_tensor& experts, const fg_tensor& shares, const fg_operand& first,
        const fg_operand& second, const fg_tensor& result)
        : fg_moe_args{} {
        struct_size = sizeof(fg_moe_args);
        tokens = input, ids = experts, weights = shares, gate_up = first, down = second, output = result;
    }
};

struct MoeRoute : fg_moe_route_args {
    MoeRoute(const fg_tensor& experts, const fg_tensor& starts, const fg_tensor& row_tokens,
             const fg_tensor& choice_rows)
        : fg_moe_route_args{sizeof(fg_moe_route_args), {}, experts, {}, {}, starts, row_tokens, choice_rows, {}} {}
};

struct MoeGateUp : fg_moe_gate_up_args {
    MoeGateUp(const fg_operand& input, const fg_operand& weights, const fg_tensor& starts, const fg_operand& output)
        : fg_moe_gate_up_args{sizeof(fg_moe_gate_up_args), {}, input, weights, starts, output, {}, {}, {}, {}, 0, 0} {}
};

struct MoeCombine : fg_moe_combine_args {
    MoeCombine(const fg_tensor& results, const fg_tensor& choice_rows, const fg_tensor& sums)
        : fg_moe_combine_args{sizeof(fg_moe_combine_args), {}, results, choice_rows, {}, sums} {}
};

struct PrenormGemm : fg_prenorm_gemm_args {
    PrenormGemm(const fg_tensor& tokens, const fg_tensor& weights, const fg_tensor& output, const fg_tensor& squares)
        : fg_prenorm_gemm_args{sizeof(fg_prenorm_gemm_args), {}, tokens, weights, output, squares} {}
};

struct IndexerLogits : fg_indexer_logits_args {
    IndexerLogits(const fg_tensor& q, const fg_tensor& k, const fg_tensor& k_scales, const fg_tensor& head_weights,
                  const fg_tensor& window_ends, const fg_tensor& output)
        : fg_indexer_logits_args{
              sizeof(fg_indexer_logits_args), {}, q, k, k_scales, head_weights, {}, window_ends, output, 0, 0} {}
};

struct PagedIndexerLogits : fg_paged_indexer_logits_args {
    PagedIndexerLogits(const fg_tensor& q, const fg_tensor& k, const fg_tensor& k_scales, const fg_tensor& head_weights,
                       const fg_tensor& context_lengths, const fg_tensor& pages, const fg_tensor& output)
        : fg_paged_indexer_logits_args{sizeof(fg_paged_indexer_logits_args),
                                       {},
                                       q,
                                       k,
                                       k_scales,
                                       head_weights,
                                       context_lengths,
                                       pages,
                                       {},
                                       output,
                                       0,
                                       0} {}
};

struct IndexerSchedule : fg_indexer_schedule_args {
    IndexerSchedule(const fg_tensor& context_lengths, const fg_tensor& output)
        : fg_indexer_schedule_args{sizeof(fg_indexer_schedule_args), {}, context_lengths, output} {}
};

struct Quantize : fg_quantize_args {
    Quantize(const fg_tensor& from, const fg_operand& to)
        : fg_quantize_args{sizeof(fg_quantize_args), {}, from, to, 0, 0, 0, 0, {}, 0, 0} {}
};

struct Dequantize : fg_dequantize_args {
    Dequantize(const fg_operand& from, const fg_tensor& to)
        : fg_dequantize_args{sizeof(fg_dequantize_args), {}, from, to} {}
};

struct RepackFp4 : fg_repack_fp4_args {
    RepackFp4(const fg_tensor& from, const fg_tensor& to)
        : fg_repack_fp4_args{sizeof(fg_repack_fp4_args), {}, from, to} {}
};

struct ConvertScales : fg_convert_scales_args {
    ConvertScales(const fg_tensor& from, const fg_tensor& to)
        : fg_convert_scales_args{sizeof(fg_convert_scales_args), {}, from, to, 0, 0} {}
};

// Owns an fg_context. It can be moved, and shared between threads by reference.
class Context {
   public:
    // `path` is an FG_PATH_ constant.
    static Context cuda(uint32_t device = 0, uint32_t path = FG_PATH_DEFAULT) {
        return Context({0, FG_BACKEND_CUDA, device, 0, path, nullptr});
    }
    static Context cpu(uint32_t threads = 0) {
        return Context({0, FG_BACKEND_CPU, 0, threads, FG_PATH_DEFAULT, nullptr});
    }
    static Context model(const std::string& gpu, uint32_t path = FG_PATH_DEFAULT) {
        return Context({0, FG_BACKEND_MODEL, 0, 0, path, gpu.c_str()});
    }

    const fg_context* get() const noexcept { return handle_.get(); }
    void preload() const { check(fg_preload(get())); }

    fg_context_info info() const {
        auto result = sized<fg_context_info>();
        check(fg_context_describe(get(), &result));
        return result;
    }

    void run(const fg_gemm_args& args, void* stream = nullptr) const { check(fg_gemm(get(), &args, stream)); }
    void run(const fg_grouped_gemm_args& args, void* stream = nullptr) const {
        check(fg_grouped_gemm(get(), &args, stream));
    }
    void run(const fg_masked_gemm_args& args, void* stream = nullptr) const {
        check(fg_masked_gemm(get(), &args, stream));
    }
    void run(const fg_k_grouped_gemm_args& args, void* stream = nullptr) const {
        check(fg_k_grouped_gemm(get(), &args, stream));
    }
    void run(const fg_linear_args& args, void* stream = nullptr) const { check(fg_linear(get(), &args, stream)); }
    void run(const fg_moe_args& args, void* stream = nullptr) const { check(fg_moe(get(), &args, stream)); }
    void run(const fg_moe_route_args& args, void* stream = nullptr) const { check(fg_moe_route(get(), &args, stream)); }
    void run(const fg_moe_gate_up_args& args, void* stream = nullptr) const {
        check(fg_moe_gate_up(get(), &args, stream));
    }
    void run(const fg_moe_combine_args& args, void* stream = nullptr) const {
        check(fg_moe_combine(get(), &args, stream));
    }
    void run(const fg_prenorm_gemm_args& args, void* stream = nullptr) const {
        check(fg_prenorm_gemm(get(), &args, stream));
    }
    void run(const fg_indexer_logits_args& args, void* stream = nullptr) const {
        check(fg_indexer_logits(get(), &args, stream));
    }
    void run(const fg_paged_indexer_logits_args& args, void* stream = nullptr) const {
        check(fg_paged_indexer_logits(get(), &args, stream));
    }
    void run(const fg_indexer_schedule_args& args, void* stream = nullptr) const {
        check(fg_indexer_schedule(get(), &args, stream));
    }
    void run(const fg_quantize_args& args, void* stream = nullptr) const { check(fg_quantize(get(), &args, stream)); }
    void run(const fg_dequantize_args& args, void* stream = nullptr) const {
        check(fg_dequantize(get(), &args, stream));
    }
    void run(const fg_convert_scales_args& args, void* stream = nullptr) const {
        check(fg_convert_scales(get(), &args, stream));
    }
    void run(const fg_repack_fp4_args& args, void* stream = nullptr) const {
        check(fg_repack_fp4(get(), &args, stream));
    }

    fg_plan_info explain(const fg_gemm_args& args) const { return ask(fg_gemm_query, args); }
    fg_plan_info explain(const fg_grouped_gemm_args& args) const { return ask(fg_grouped_gemm_query, args); }
    fg_plan_info explain(const fg_masked_gemm_args& args) const { return ask(fg_masked_gemm_query, args); }
    fg_plan_info explain(const fg_k_grouped_gemm_args& args) const { return ask(fg_k_grouped_gemm_query, args); }
    fg_plan_info explain(const fg_linear_args& args) const { return ask(fg_linear_query, args); }
    fg_plan_info explain(const fg_moe_args& args) const { return ask(fg_moe_query, args); }
    fg_plan_info explain(const fg_moe_gate_up_args& args) const { return ask(fg_moe_gate_up_query, args); }
    fg_plan_info explain(const fg_prenorm_gemm_args& args) const { return ask(fg_prenorm_gemm_query, args); }
    fg_plan_info explain(const fg_indexer_logits_args& args) const { return ask(fg_indexer_logits_query, args); }
    fg_plan_info explain(const fg_paged_indexer_logits_args& args) const {
        return ask(fg_paged_indexer_logits_query, args);
    }
    fg_plan_info explain(const fg_quantize_args& args) const { return ask(fg_quantize_query, args); }

    // Invalid arguments still throw.
    template <class Args>
    bool supports(const Args& args) const {
        try {
            explain(args);
        } catch (const UnsupportedError&) {
            return false;
        }
        return true;
    }

   private:
    struct Destroy {
        void operator()(fg_context* context) const noexcept { fg_context_destroy(context); }
    };

    template <class Struct>
    static Struct sized() {
        Struct result{};
        result.struct_size = sizeof(Struct);
        return result;
    }

    template <class Query, class Args>
    fg_plan_info ask(Query query, const Args& args) const {
        auto result = sized<fg_plan_info>();
        check(query(get(), &args, &result));
        return result;
    }

    explicit Context(fg_context_args args) {
        args.struct_size = sizeof(args);
        fg_context* created = nullptr;
        check(fg_context_create(&args, &created));
        handle_.reset(created);
    }

    std::unique_ptr<fg_context, Destroy> handle_;
};

}  // namespace ferrogemm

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

struct WorkspaceError : StatusError<FG_NEEDS_WORKSPACE> {
    using StatusError::StatusError;
    uint64_t needed_bytes = fg_last_needed_workspace();
};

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
    return {data, scales, block_rows, block_k, FG_PACKING_PLAIN, {}, nullptr};
}

// A builder takes an operation's required arguments. Set the others afterwards as needed. `make generate` writes these.
// clang-format off
struct Gemm : fg_gemm_args {
    Gemm(const fg_operand& a_, const fg_operand& b_, const fg_tensor& d_)
        : fg_gemm_args{} {
        struct_size = sizeof(fg_gemm_args);
        a = a_;
        b = b_;
        d = d_;
    }
};

struct GroupedGemm : fg_grouped_gemm_args {
    GroupedGemm(const fg_operand& a_, const fg_operand& b_, const fg_tensor& d_,
                const fg_tensor& layout_, uint32_t layout_kind_)
        : fg_grouped_gemm_args{} {
        struct_size = sizeof(fg_grouped_gemm_args);
        a = a_;
        b = b_;
        d = d_;
        layout = layout_;
        layout_kind = layout_kind_;
    }
};

struct MaskedGemm : fg_masked_gemm_args {
    MaskedGemm(const fg_operand& a_, const fg_operand& b_, const fg_tensor& d_,
               const fg_tensor& counts_)
        : fg_masked_gemm_args{} {
        struct_size = sizeof(fg_masked_gemm_args);
        a = a_;
        b = b_;
        d = d_;
        counts = counts_;
    }
};

struct KGroupedGemm : fg_k_grouped_gemm_args {
    KGroupedGemm(const fg_operand& a_, const fg_operand& b_, const fg_tensor& d_,
                 const fg_tensor& layout_, uint32_t layout_kind_)
        : fg_k_grouped_gemm_args{} {
        struct_size = sizeof(fg_k_grouped_gemm_args);
        a = a_;
        b = b_;
        d = d_;
        layout = layout_;
        layout_kind = layout_kind_;
    }
};

struct Linear : fg_linear_args {
    Linear(const fg_tensor& a_, const fg_operand& b_, const fg_tensor& d_)
        : fg_linear_args{} {
        struct_size = sizeof(fg_linear_args);
        a = a_;
        b = b_;
        d = d_;
    }
};

struct Mlp : fg_mlp_args {
    Mlp(const fg_operand& tokens_, const fg_operand& gate_up_, const fg_operand& down_,
        const fg_tensor& output_)
        : fg_mlp_args{} {
        struct_size = sizeof(fg_mlp_args);
        tokens = tokens_;
        gate_up = gate_up_;
        down = down_;
        output = output_;
    }
};

struct Moe : fg_moe_args {
    Moe(const fg_operand& tokens_, const fg_tensor& ids_, const fg_tensor& weights_,
        const fg_operand& gate_up_, const fg_operand& down_, const fg_tensor& output_)
        : fg_moe_args{} {
        struct_size = sizeof(fg_moe_args);
        tokens = tokens_;
        ids = ids_;
        weights = weights_;
        gate_up = gate_up_;
        down = down_;
        output = output_;
    }
};

struct ChooseExperts : fg_choose_experts_args {
    ChooseExperts(const fg_router& router_, const fg_tensor& ids_, const fg_tensor& weights_)
        : fg_choose_experts_args{} {
        struct_size = sizeof(fg_choose_experts_args);
        router = router_;
        ids = ids_;
        weights = weights_;
    }
};

struct MoeRoute : fg_moe_route_args {
    MoeRoute(const fg_tensor& ids_, const fg_tensor& offsets_, const fg_tensor& sources_,
             const fg_tensor& places_)
        : fg_moe_route_args{} {
        struct_size = sizeof(fg_moe_route_args);
        ids = ids_;
        offsets = offsets_;
        sources = sources_;
        places = places_;
    }
};

struct MoeGather : fg_moe_gather_args {
    MoeGather(const fg_operand& tokens_, const fg_tensor& sources_, const fg_operand& rows_)
        : fg_moe_gather_args{} {
        struct_size = sizeof(fg_moe_gather_args);
        tokens = tokens_;
        sources = sources_;
        rows = rows_;
    }
};

struct MoeGateUp : fg_moe_gate_up_args {
    MoeGateUp(const fg_operand& tokens_, const fg_operand& gate_up_, const fg_tensor& offsets_,
              const fg_operand& hidden_)
        : fg_moe_gate_up_args{} {
        struct_size = sizeof(fg_moe_gate_up_args);
        tokens = tokens_;
        gate_up = gate_up_;
        offsets = offsets_;
        hidden = hidden_;
    }
};

struct Activate : fg_activate_args {
    Activate(const fg_tensor& gate_up_, const fg_operand& hidden_)
        : fg_activate_args{} {
        struct_size = sizeof(fg_activate_args);
        gate_up = gate_up_;
        hidden = hidden_;
    }
};

struct ActivateBackward : fg_activate_backward_args {
    ActivateBackward(const fg_tensor& gate_up_, const fg_tensor& hidden_gradient_, const fg_tensor& gate_up_gradient_)
        : fg_activate_backward_args{} {
        struct_size = sizeof(fg_activate_backward_args);
        gate_up = gate_up_;
        hidden_gradient = hidden_gradient_;
        gate_up_gradient = gate_up_gradient_;
    }
};

struct MoeCombine : fg_moe_combine_args {
    MoeCombine(const fg_tensor& rows_, const fg_tensor& places_, const fg_tensor& output_)
        : fg_moe_combine_args{} {
        struct_size = sizeof(fg_moe_combine_args);
        rows = rows_;
        places = places_;
        output = output_;
    }
};

struct PrenormGemm : fg_prenorm_gemm_args {
    PrenormGemm(const fg_tensor& a_, const fg_tensor& b_, const fg_tensor& d_,
                const fg_tensor& square_sums_)
        : fg_prenorm_gemm_args{} {
        struct_size = sizeof(fg_prenorm_gemm_args);
        a = a_;
        b = b_;
        d = d_;
        square_sums = square_sums_;
    }
};

struct HyperConnection : fg_hyper_connection_args {
    HyperConnection(const fg_tensor& x_, const fg_tensor& residual_, const fg_tensor& post_mix_,
                    const fg_tensor& comb_mix_, const fg_tensor& weights_, const fg_tensor& mix_scales_,
                    const fg_tensor& mix_biases_, const fg_tensor& norm_weights_, const fg_tensor& new_residual_,
                    const fg_tensor& new_post_mix_, const fg_tensor& new_comb_mix_)
        : fg_hyper_connection_args{} {
        struct_size = sizeof(fg_hyper_connection_args);
        x = x_;
        residual = residual_;
        post_mix = post_mix_;
        comb_mix = comb_mix_;
        weights = weights_;
        mix_scales = mix_scales_;
        mix_biases = mix_biases_;
        norm_weights = norm_weights_;
        new_residual = new_residual_;
        new_post_mix = new_post_mix_;
        new_comb_mix = new_comb_mix_;
    }
};

struct IndexerLogits : fg_indexer_logits_args {
    IndexerLogits(const fg_tensor& queries_, const fg_tensor& keys_, const fg_tensor& key_scales_,
                  const fg_tensor& weights_, const fg_tensor& ends_, const fg_tensor& logits_)
        : fg_indexer_logits_args{} {
        struct_size = sizeof(fg_indexer_logits_args);
        queries = queries_;
        keys = keys_;
        key_scales = key_scales_;
        weights = weights_;
        ends = ends_;
        logits = logits_;
    }
};

struct PagedIndexerLogits : fg_paged_indexer_logits_args {
    PagedIndexerLogits(const fg_tensor& queries_, const fg_tensor& keys_, const fg_tensor& key_scales_,
                       const fg_tensor& weights_, const fg_tensor& lengths_, const fg_tensor& page_table_,
                       const fg_tensor& logits_)
        : fg_paged_indexer_logits_args{} {
        struct_size = sizeof(fg_paged_indexer_logits_args);
        queries = queries_;
        keys = keys_;
        key_scales = key_scales_;
        weights = weights_;
        lengths = lengths_;
        page_table = page_table_;
        logits = logits_;
    }
};

struct IndexerSchedule : fg_indexer_schedule_args {
    IndexerSchedule(const fg_tensor& lengths_, const fg_tensor& schedule_)
        : fg_indexer_schedule_args{} {
        struct_size = sizeof(fg_indexer_schedule_args);
        lengths = lengths_;
        schedule = schedule_;
    }
};

struct Quantize : fg_quantize_args {
    Quantize(const fg_tensor& values_, const fg_operand& output_)
        : fg_quantize_args{} {
        struct_size = sizeof(fg_quantize_args);
        values = values_;
        output = output_;
    }
};

struct Dequantize : fg_dequantize_args {
    Dequantize(const fg_operand& input_, const fg_tensor& values_)
        : fg_dequantize_args{} {
        struct_size = sizeof(fg_dequantize_args);
        input = input_;
        values = values_;
    }
};

struct ConvertScales : fg_convert_scales_args {
    ConvertScales(const fg_tensor& input_, const fg_tensor& output_)
        : fg_convert_scales_args{} {
        struct_size = sizeof(fg_convert_scales_args);
        input = input_;
        output = output_;
    }
};

struct Repack : fg_repack_args {
    Repack(const fg_operand& input_, const fg_operand& output_)
        : fg_repack_args{} {
        struct_size = sizeof(fg_repack_args);
        input = input_;
        output = output_;
    }
};

struct RepackFp4 : fg_repack_fp4_args {
    RepackFp4(const fg_tensor& input_, const fg_tensor& output_)
        : fg_repack_fp4_args{} {
        struct_size = sizeof(fg_repack_fp4_args);
        input = input_;
        output = output_;
    }
};

namespace detail {
inline fg_status run(const fg_context* context, const fg_gemm_args& args, void* last) {
    return fg_gemm(context, &args, last);
}
inline fg_status run(const fg_context* context, const fg_grouped_gemm_args& args, void* last) {
    return fg_grouped_gemm(context, &args, last);
}
inline fg_status run(const fg_context* context, const fg_masked_gemm_args& args, void* last) {
    return fg_masked_gemm(context, &args, last);
}
inline fg_status run(const fg_context* context, const fg_k_grouped_gemm_args& args, void* last) {
    return fg_k_grouped_gemm(context, &args, last);
}
inline fg_status run(const fg_context* context, const fg_linear_args& args, void* last) {
    return fg_linear(context, &args, last);
}
inline fg_status run(const fg_context* context, const fg_mlp_args& args, void* last) {
    return fg_mlp(context, &args, last);
}
inline fg_status run(const fg_context* context, const fg_moe_args& args, void* last) {
    return fg_moe(context, &args, last);
}
inline fg_status run(const fg_context* context, const fg_choose_experts_args& args, void* last) {
    return fg_choose_experts(context, &args, last);
}
inline fg_status run(const fg_context* context, const fg_moe_route_args& args, void* last) {
    return fg_moe_route(context, &args, last);
}
inline fg_status run(const fg_context* context, const fg_moe_gather_args& args, void* last) {
    return fg_moe_gather(context, &args, last);
}
inline fg_status run(const fg_context* context, const fg_moe_gate_up_args& args, void* last) {
    return fg_moe_gate_up(context, &args, last);
}
inline fg_status run(const fg_context* context, const fg_activate_args& args, void* last) {
    return fg_activate(context, &args, last);
}
inline fg_status run(const fg_context* context, const fg_activate_backward_args& args, void* last) {
    return fg_activate_backward(context, &args, last);
}
inline fg_status run(const fg_context* context, const fg_moe_combine_args& args, void* last) {
    return fg_moe_combine(context, &args, last);
}
inline fg_status run(const fg_context* context, const fg_prenorm_gemm_args& args, void* last) {
    return fg_prenorm_gemm(context, &args, last);
}
inline fg_status run(const fg_context* context, const fg_hyper_connection_args& args, void* last) {
    return fg_hyper_connection(context, &args, last);
}
inline fg_status run(const fg_context* context, const fg_indexer_logits_args& args, void* last) {
    return fg_indexer_logits(context, &args, last);
}
inline fg_status run(const fg_context* context, const fg_paged_indexer_logits_args& args, void* last) {
    return fg_paged_indexer_logits(context, &args, last);
}
inline fg_status run(const fg_context* context, const fg_indexer_schedule_args& args, void* last) {
    return fg_indexer_schedule(context, &args, last);
}
inline fg_status run(const fg_context* context, const fg_quantize_args& args, void* last) {
    return fg_quantize(context, &args, last);
}
inline fg_status run(const fg_context* context, const fg_dequantize_args& args, void* last) {
    return fg_dequantize(context, &args, last);
}
inline fg_status run(const fg_context* context, const fg_convert_scales_args& args, void* last) {
    return fg_convert_scales(context, &args, last);
}
inline fg_status run(const fg_context* context, const fg_repack_args& args, void* last) {
    return fg_repack(context, &args, last);
}
inline fg_status run(const fg_context* context, const fg_repack_fp4_args& args, void* last) {
    return fg_repack_fp4(context, &args, last);
}
inline fg_status query(const fg_context* context, const fg_gemm_args& args, fg_plan_info* last) {
    return fg_gemm_query(context, &args, last);
}
inline fg_status query(const fg_context* context, const fg_grouped_gemm_args& args, fg_plan_info* last) {
    return fg_grouped_gemm_query(context, &args, last);
}
inline fg_status query(const fg_context* context, const fg_masked_gemm_args& args, fg_plan_info* last) {
    return fg_masked_gemm_query(context, &args, last);
}
inline fg_status query(const fg_context* context, const fg_k_grouped_gemm_args& args, fg_plan_info* last) {
    return fg_k_grouped_gemm_query(context, &args, last);
}
inline fg_status query(const fg_context* context, const fg_linear_args& args, fg_plan_info* last) {
    return fg_linear_query(context, &args, last);
}
inline fg_status query(const fg_context* context, const fg_mlp_args& args, fg_plan_info* last) {
    return fg_mlp_query(context, &args, last);
}
inline fg_status query(const fg_context* context, const fg_moe_args& args, fg_plan_info* last) {
    return fg_moe_query(context, &args, last);
}
inline fg_status query(const fg_context* context, const fg_choose_experts_args& args, fg_plan_info* last) {
    return fg_choose_experts_query(context, &args, last);
}
inline fg_status query(const fg_context* context, const fg_moe_gate_up_args& args, fg_plan_info* last) {
    return fg_moe_gate_up_query(context, &args, last);
}
inline fg_status query(const fg_context* context, const fg_prenorm_gemm_args& args, fg_plan_info* last) {
    return fg_prenorm_gemm_query(context, &args, last);
}
inline fg_status query(const fg_context* context, const fg_hyper_connection_args& args, fg_plan_info* last) {
    return fg_hyper_connection_query(context, &args, last);
}
inline fg_status query(const fg_context* context, const fg_indexer_logits_args& args, fg_plan_info* last) {
    return fg_indexer_logits_query(context, &args, last);
}
inline fg_status query(const fg_context* context, const fg_paged_indexer_logits_args& args, fg_plan_info* last) {
    return fg_paged_indexer_logits_query(context, &args, last);
}
inline fg_status query(const fg_context* context, const fg_quantize_args& args, fg_plan_info* last) {
    return fg_quantize_query(context, &args, last);
}
}  // namespace detail
// clang-format on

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

    // Each takes a builder, or an operation's C struct.
    template <class Args>
    void run(const Args& args, void* stream = nullptr) const {
        check(detail::run(get(), args, stream));
    }

    template <class Args>
    fg_plan_info explain(const Args& args) const {
        auto result = sized<fg_plan_info>();
        check(detail::query(get(), args, &result));
        return result;
    }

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

    explicit Context(fg_context_args args) {
        args.struct_size = sizeof(args);
        fg_context* created = nullptr;
        check(fg_context_create(&args, &created));
        handle_.reset(created);
    }

    std::unique_ptr<fg_context, Destroy> handle_;
};

}  // namespace ferrogemm

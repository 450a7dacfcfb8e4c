// Part of ggml's CUDA back end. The linker sends it the quantised products of more than a few tokens, which ggml would
// give to its "mmq" kernels. With FERROGEMM_ENGINES=off, it passes them all on.
#include <cstdlib>
#include <mutex>
#include <optional>
#include <string_view>

#include "ggml-cuda/common.cuh"
#include "ggml-cuda/unary.cuh"
#include "products.hpp"

namespace fg = ferrogemm;

using Backend = ggml_backend_cuda_context;
using Fusion = ggml_cuda_mm_fusion_args_host;
using Multiply = void(Backend&, const ggml_tensor*, const ggml_tensor*, const ggml_tensor*, ggml_tensor*,
                      const Fusion*);

Multiply multiply_in_ggml asm("__real_" MMQ_SYMBOL), multiply asm("__wrap_" MMQ_SYMBOL);

namespace {

// It is never destroyed, since the driver may shut down first.
const fg::Context& context_of(int device) {
    static std::once_flag made[GGML_CUDA_MAX_DEVICES];
    static const fg::Context* contexts[GGML_CUDA_MAX_DEVICES];
    std::call_once(made[device],
                   [&] { contexts[device] = new fg::Context(fg::Context::cuda(ggml_cuda_get_device())); });
    return *contexts[device];
}

struct Plan {
    std::vector<fg::Linear> calls;
    uint64_t workspace_bytes = 0;
};

// None unless the tuned kernels take all the nodes. A node's calls differ only in their addresses.
std::optional<Plan> plan_of(const fg::Context& context, const std::vector<const ggml_tensor*>& nodes) try {
    Plan plan;
    for (const ggml_tensor* node : nodes) {
        const std::vector<fg::Linear> calls = calls_of(*node);
        if (calls.empty()) return {};
        const fg_plan_info info = context.explain(calls.front());
        if (info.slow || std::string_view(info.path) != "hopper") return {};
        plan.calls.insert(plan.calls.end(), calls.begin(), calls.end());
        plan.workspace_bytes = std::max(plan.workspace_bytes, info.workspace_bytes);
    }
    return plan;
} catch (const fg::UnsupportedError&) {
    return {};
} catch (const fg::InvalidArgumentError&) {
    return {};
}

// Whether the output is one product, or SwiGLU of two.
bool is_plain(const Fusion* fusion) {
    return !fusion || (fusion->gate && !fusion->x_scale && fusion->glu_op == GGML_GLU_OP_SWIGLU);
}

bool try_to_multiply(Backend& backend, ggml_tensor& output, const Fusion* fusion) {
    static const char* const setting = std::getenv("FERROGEMM_ENGINES");
    if ((setting && std::string_view(setting) == "off") || !is_plain(fusion)) return false;
    const fg::Context& context = context_of(backend.device);
    // ggml has room for the products that it fuses away.
    using Nodes = std::vector<const ggml_tensor*>;
    std::optional<Plan> plan = plan_of(context, fusion ? Nodes{output.src[0], output.src[1]} : Nodes{&output});
    if (!plan) return false;
    static std::once_flag said;
    std::call_once(said, [] { GGML_LOG_INFO("ferrogemm runs the quantised products of many tokens\n"); });

    const ggml_cuda_pool_alloc<char> workspace(backend.pool(), std::max<uint64_t>(plan->workspace_bytes, 1));
    for (fg::Linear& call : plan->calls) {
        call.options.workspace = workspace.ptr, call.options.workspace_bytes = plan->workspace_bytes;
        context.run(call, backend.stream());
    }
    if (fusion) ggml_cuda_op_swiglu(backend, &output);
    return true;
}

}  // namespace

void multiply(Backend& backend, const ggml_tensor* weights, const ggml_tensor* tokens, const ggml_tensor* ids,
              ggml_tensor* output, const Fusion* fusion) try {
    // ggml also calls this on slices of its own making, which are no nodes.
    const bool is_node = fusion || (output->src[0] == weights && output->src[1] == tokens);
    if (!is_node || !try_to_multiply(backend, *output, fusion))
        multiply_in_ggml(backend, weights, tokens, ids, output, fusion);
} catch (const fg::Error& error) {
    GGML_ABORT("ferrogemm: %s", error.what());
}

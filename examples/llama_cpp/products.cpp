#include "products.hpp"

#include <map>

namespace fg = ferrogemm;

namespace {

const std::map<ggml_type, uint32_t> TYPES = {
    {GGML_TYPE_F32, FG_F32},
    {GGML_TYPE_F16, FG_F16},
    {GGML_TYPE_BF16, FG_BF16},
    {GGML_TYPE_I32, FG_I32},
    {GGML_TYPE_Q8_0, FG_GGUF_Q8_0},
    {GGML_TYPE_Q4_0, FG_GGUF_Q4_0},
    {GGML_TYPE_Q4_1, FG_GGUF_Q4_1},
    {GGML_TYPE_Q5_0, FG_GGUF_Q5_0},
    {GGML_TYPE_Q5_1, FG_GGUF_Q5_1},
    {GGML_TYPE_Q2_K, FG_GGUF_Q2_K},
    {GGML_TYPE_Q3_K, FG_GGUF_Q3_K},
    {GGML_TYPE_Q4_K, FG_GGUF_Q4_K},
    {GGML_TYPE_Q5_K, FG_GGUF_Q5_K},
    {GGML_TYPE_Q6_K, FG_GGUF_Q6_K},
    {GGML_TYPE_IQ4_NL, FG_GGUF_IQ4_NL},
    {GGML_TYPE_IQ4_XS, FG_GGUF_IQ4_XS},
    {GGML_TYPE_IQ2_XXS, FG_GGUF_IQ2_XXS},
    {GGML_TYPE_MXFP4, FG_GGUF_MXFP4},
};

bool is_describable(const ggml_tensor* tensor) {
    if (!tensor) return true;
    for (const size_t stride : tensor->nb)
        if (stride % ggml_type_size(tensor->type) != 0) return false;
    return TYPES.count(tensor->type) && (!ggml_is_quantized(tensor->type) || ggml_is_contiguous_rows(tensor));
}

// Its first `rank` axes, at these indices of the third and fourth. ggml lists the innermost axis first, and counts
// strides in bytes.
fg_tensor part_of(const ggml_tensor& tensor, uint32_t rank, int64_t third = 0, int64_t fourth = 0) {
    const uintptr_t address = reinterpret_cast<uintptr_t>(tensor.data) + third * tensor.nb[2] + fourth * tensor.nb[3];
    fg_tensor result{reinterpret_cast<const void*>(address), TYPES.at(tensor.type), rank, {}, {}};
    for (uint32_t axis = 0; axis < rank; ++axis) {
        const int64_t blocks = tensor.nb[axis] / ggml_type_size(tensor.type);
        result.shape[rank - 1 - axis] = tensor.ne[axis];
        result.strides[rank - 1 - axis] = axis == 0 ? blocks : blocks * ggml_blck_size(tensor.type);
    }
    return result;
}

// A matrix of weights may serve several neighbouring matrices of tokens.
std::vector<fg::Linear> by_matrices(const ggml_tensor& weights, const ggml_tensor& tokens, const ggml_tensor& output) {
    std::vector<fg::Linear> calls;
    for (int64_t fourth = 0; fourth < output.ne[3]; ++fourth)
        for (int64_t third = 0; third < output.ne[2]; ++third) {
            const fg_tensor matrix =
                part_of(weights, 2, third * weights.ne[2] / output.ne[2], fourth * weights.ne[3] / output.ne[3]);
            calls.emplace_back(part_of(tokens, 2, third, fourth), fg::operand(matrix),
                               part_of(output, 2, third, fourth));
        }
    return calls;
}

}  // namespace

std::vector<fg::Linear> calls_of(const ggml_tensor& node) {
    if (node.op != GGML_OP_MUL_MAT && node.op != GGML_OP_MUL_MAT_ID) return {};
    const ggml_tensor *weights = node.src[0], *tokens = node.src[1], *ids = node.src[2];
    if (!is_describable(weights) || !is_describable(tokens) || !is_describable(ids) || !is_describable(&node))
        return {};
    // A node may ask that its tokens be rounded to no less than some type.
    const ggml_prec least = ggml_prec_get_src(&node, 1),
                    ours = weights->type == GGML_TYPE_F16 ? GGML_PREC_F16 : GGML_PREC_BF16;
    if (least != GGML_PREC_UNDEFINED && least < ours) return {};
    if (node.op == GGML_OP_MUL_MAT) return by_matrices(*weights, *tokens, node);
    fg::Linear call(part_of(*tokens, 3), fg::operand(part_of(*weights, 3)), part_of(node, 3));
    call.ids = part_of(*ids, 2);
    return {call};
}

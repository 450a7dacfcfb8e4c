// A ggml back end that takes the products on host memory, and leaves all else to ggml's own. GGML_BACKEND_PATH loads
// it.
#include <ggml-backend-impl.h>
#include <ggml-impl.h>

#include "products.hpp"

namespace fg = ferrogemm;

namespace {

constexpr char NAME[] = "ferrogemm";

struct State {
    fg::Context context = fg::Context::cpu();
    int threads = 0;
};

State& state_of(ggml_backend_t backend) { return *static_cast<State*>(backend->context); }

ggml_status compute(ggml_backend_t backend, ggml_cgraph* graph) try {
    for (int index = 0; index < graph->n_nodes; ++index) {
        const ggml_tensor& node = *graph->nodes[index];
        if (!(node.flags & GGML_TENSOR_FLAG_COMPUTE) || ggml_op_is_empty(node.op) || ggml_is_empty(&node)) continue;
        const std::vector<fg::Linear> calls = calls_of(node);
        if (calls.empty()) throw fg::UnsupportedError(ggml_op_desc(&node));
        for (const fg::Linear& call : calls) state_of(backend).context.run(call);
    }
    return GGML_STATUS_SUCCESS;
} catch (const fg::Error& error) {
    GGML_LOG_ERROR("%s: %s\n", NAME, error.what());
    return GGML_STATUS_FAILED;
}

// The library knows what it takes. A node's calls differ only in their addresses.
bool supports(ggml_backend_dev_t, const ggml_tensor* node) try {
    static const fg::Context context = fg::Context::cpu();
    const std::vector<fg::Linear> calls = calls_of(*node);
    return calls.empty() ? ggml_op_is_empty(node->op) : context.supports(calls.front());
} catch (const fg::InvalidArgumentError&) {
    return false;
}

void set_threads(ggml_backend_t backend, int threads) {
    if (State& state = state_of(backend); threads != state.threads) state = {fg::Context::cpu(threads), threads};
}

ggml_backend_t new_backend(ggml_backend_dev_t device, const char*) {
    static ggml_guid guid = "ferrogemm/ggml1";
    ggml_backend_i functions{};
    functions.get_name = [](ggml_backend_t) { return NAME; };
    functions.graph_compute = compute;
    functions.free = [](ggml_backend_t backend) { delete &state_of(backend), delete backend; };
    return new ggml_backend{&guid, functions, device, new State};
}

ggml_backend_device_i device_functions() {
    ggml_backend_device_i functions{};
    functions.get_name = functions.get_description = [](ggml_backend_dev_t) { return NAME; };
    functions.get_memory = [](ggml_backend_dev_t, size_t* free, size_t* total) { *free = *total = 0; };
    functions.get_type = [](ggml_backend_dev_t) { return GGML_BACKEND_DEVICE_TYPE_ACCEL; };
    functions.get_props = [](ggml_backend_dev_t, ggml_backend_dev_props* properties) {
        properties->name = properties->description = NAME;
        properties->type = GGML_BACKEND_DEVICE_TYPE_ACCEL;
        properties->caps.mmap_support = true;
    };
    functions.init_backend = new_backend;
    functions.get_buffer_type = [](ggml_backend_dev_t) { return ggml_backend_cpu_buffer_type(); };
    functions.supports_op = supports;
    functions.supports_buft = [](ggml_backend_dev_t, ggml_backend_buffer_type_t type) {
        return ggml_backend_buft_is_host(type);
    };
    return functions;
}

ggml_backend_reg_i registry_functions() {
    ggml_backend_reg_i functions{};
    functions.get_name = [](ggml_backend_reg_t) { return NAME; };
    functions.get_device_count = [](ggml_backend_reg_t) { return size_t{1}; };
    functions.get_device = [](ggml_backend_reg_t registry, size_t) {
        static ggml_backend_device device{device_functions(), registry, nullptr};
        return &device;
    };
    functions.get_proc_address = [](ggml_backend_reg_t, const char* name) {
        return std::string(name) == "ggml_backend_set_n_threads" ? reinterpret_cast<void*>(set_threads) : nullptr;
    };
    return functions;
}

}  // namespace

extern "C" ggml_backend_reg_t ggml_backend_init() {
    static ggml_backend_reg registry{GGML_BACKEND_API_VERSION, registry_functions(), nullptr};
    return &registry;
}

// Measures what a call costs the host: the first one, and a warm one beside the driver's launch of an empty kernel.
//
//   cc -O2 -Iexamples/c tools/host_cost.c $(pkg-config --cflags --libs ferrogemm) -ldl
#define _POSIX_C_SOURCE 200809L
#include <ferrogemm.h>
#include <time.h>

#include "device_memory.h"

enum { M = 16, N = 128, K = 256, CALLS = 200, ROUNDS = 101 };

static const char EMPTY_KERNEL[] = ".version 8.0\n.target sm_90\n.address_size 64\n.visible .entry empty() { ret; }";

typedef int (*launch_function)(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*,
                               void**, void**);

static struct {
    fg_context* context;
    fg_gemm_args gemm;
    void *stream, *kernel;
    launch_function launch;
} state;

static double microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e6 + (double)now.tv_nsec / 1e3;
}

static int call_ferrogemm(void) { return fg_gemm(state.context, &state.gemm, state.stream); }
static int call_driver(void) { return state.launch(state.kernel, 1, 1, 1, 32, 1, 1, 0, state.stream, NULL, NULL); }

static int ascending(const void* a, const void* b) { return *(const double*)a < *(const double*)b ? -1 : 1; }

// The rounds are short enough that the stream's queue never fills.
static double median_cost(int (*call)(void)) {
    double costs[ROUNDS];
    for (int round = 0; round < ROUNDS; ++round) {
        const double start = microseconds();
        for (int i = 0; i < CALLS; ++i)
            if (call() != 0) fprintf(stderr, "a call failed: %s\n", fg_last_error()), exit(1);
        costs[round] = (microseconds() - start) / CALLS;
        DRIVER("cuStreamSynchronize", (void*), state.stream);
    }
    qsort(costs, ROUNDS, sizeof *costs, ascending);
    return costs[ROUNDS / 2];
}

static fg_tensor zeros(uint32_t dtype, int64_t rows, int64_t columns) {
    static const float nothing[N * K];
    return (fg_tensor){copy_to_gpu(nothing, sizeof nothing), dtype, 2, {rows, columns}, {columns, 1}};
}

int main(void) {
    DRIVER("cuInit", (unsigned), 0);
    state.gemm = (fg_gemm_args){.struct_size = sizeof state.gemm,
                                .a = {.data = zeros(FG_E4M3, M, K), .scales = zeros(FG_F32, M, K / 128)},
                                .b = {.data = zeros(FG_E4M3, N, K), .scales = zeros(FG_F32, N / 128, K / 128)},
                                .d = zeros(FG_BF16, M, N)};
    DRIVER("cuStreamCreate", (void**, unsigned), &state.stream, 1);

    const double start = microseconds();
    const fg_context_args where = {.struct_size = sizeof where};
    if (fg_context_create(&where, &state.context) || call_ferrogemm()) return fprintf(stderr, "%s\n", fg_last_error());
    DRIVER("cuStreamSynchronize", (void*), state.stream);
    printf("context and first product: %.1f ms\n", (microseconds() - start) / 1e3);

    void* module;
    DRIVER("cuModuleLoadData", (void**, const void*), &module, EMPTY_KERNEL);
    DRIVER("cuModuleGetFunction", (void**, void*, const char*), &state.kernel, module, "empty");
    state.launch = (launch_function)driver_function("cuLaunchKernel");
    printf("driver's launch of an empty kernel: %.2f us\n", median_cost(call_driver));
    printf("fg_gemm: %.2f us\n", median_cost(call_ferrogemm));
    state.gemm.options.flags = FG_TRUST_POINTERS;
    printf("fg_gemm with FG_TRUST_POINTERS: %.2f us\n", median_cost(call_ferrogemm));
    return 0;
}

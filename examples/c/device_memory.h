// GPU memory for the examples, straight from the driver, so that they build without a CUDA toolkit.
// An engine uses its own allocator, such as cudaMalloc.
#ifndef DEVICE_MEMORY_H
#define DEVICE_MEMORY_H

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

typedef void (*any_function)(void);

static inline any_function driver_function(const char* name) {
    any_function function;
    *(void**)&function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
    return function;
}

// Calls a driver function whose parameters are `types`, and exits if it fails.
#define DRIVER(name, types, ...)                                       \
    do {                                                               \
        int code = ((int(*) types)driver_function(name))(__VA_ARGS__); \
        if (code != 0) {                                               \
            fprintf(stderr, "%s failed with %d\n", name, code);        \
            exit(1);                                                   \
        }                                                              \
    } while (0)

// Call it once a ferrogemm context for GPU 0 exists. The memory lasts until the program ends.
static inline void* copy_to_gpu(const void* host, size_t bytes) {
    void *context, *device;
    DRIVER("cuDevicePrimaryCtxRetain", (void**, int), &context, 0);
    DRIVER("cuCtxSetCurrent", (void*), context);
    DRIVER("cuMemAlloc_v2", (void**, size_t), &device, bytes);
    DRIVER("cuMemcpyHtoD_v2", (void*, const void*, size_t), device, host, bytes);
    return device;
}

// Waits for the default stream.
static inline void copy_from_gpu(void* host, const void* device, size_t bytes) {
    DRIVER("cuMemcpyDtoH_v2", (void*, const void*, size_t), host, device, bytes);
}

#endif

// A libcuda.so.1 with two GPUs that runs nothing. It checks the rules that the real one documents, and prints each
// launch unless STAND_IN_QUIET is set.
// STAND_IN_CAPABILITY sets the cards' compute capability, and STAND_IN_FAIL names a function that fails.
// With STAND_IN_FREED, no memory is a GPU's, and after STAND_IN_RESET the contexts are new ones. STAND_IN_VERSION is
// the CUDA version, and STAND_IN_CLUSTER the largest cluster.
// The bits of an address from 40 up are 1 + its GPU, 3 for pinned memory, or else the host's. With STAND_IN_PEERS each
// GPU reaches the other's, and STAND_IN_ALLOCATION is the size of each allocation. A stream is the current context's,
// but for FOREIGN and GREEN, which are also contexts on GPU 0.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    INVALID_VALUE = 1,
    INVALID_CONTEXT = 201,
    NO_BINARY = 209,
    INVALID_CLUSTER_SIZE = 912,
    FROM_A_LATER_DRIVER = 4242
};

enum { FOREIGN = 100, GREEN = 200, CREATED = 300, GREEN_SMS = 8, GREEN_CLUSTER = 2 };

#define MAY_FAIL \
    if (getenv("STAND_IN_FAIL") && strcmp(getenv("STAND_IN_FAIL"), __func__) == 0) return FROM_A_LATER_DRIVER

// A context is 1 + its GPU. So are its modules and functions.
static __thread intptr_t stack[8];
static __thread int depth;
static int retained, modules, streams, maps, compiled;
static size_t allocated;

typedef struct {
    unsigned id, padding, value[16];
} launch_attribute;

typedef struct {
    unsigned grid[3], block[3], shared_bytes;
    void* stream;
    launch_attribute* attributes;
    unsigned attribute_count;
} launch_config;

int stand_in_depth(void) { return depth; }
int stand_in_maps(void) { return maps; }
int stand_in_compiled(void) { return compiled; }
int stand_in_held(void) { return retained + modules + streams; }

static int setting(const char* name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }
static int capability(void) { return setting("STAND_IN_CAPABILITY", 90); }
static unsigned largest_cluster(void) { return (unsigned)setting("STAND_IN_CLUSTER", 8); }
static int shared_bytes(void) {
    return capability() == 80 ? 166912 : capability() / 10 == 9 || capability() / 10 == 10 ? 232448 : 101376;
}

// A cubin runs on later minor versions, except on Jetson, and PTX on anything later.
static int can_run(const char* image) {
    if (memcmp(image, "\177ELF", 4) != 0) {
        const char* target = strstr(image, ".target sm_");
        return target && atoi(target + strlen(".target sm_")) <= capability() && ++compiled;
    }
    // The ELF flags hold the architecture: in their first byte up to ABI version 7, and then in their second.
    const int architecture = (unsigned char)image[48 + (image[8] > 7)];
    return capability() != 87 && architecture / 10 == capability() / 10 && architecture <= capability();
}

int cuInit(void) {
    MAY_FAIL;
    return 0;
}
int cuDriverGetVersion(int* version) { return *version = setting("STAND_IN_VERSION", 12090), 0; }
int cuGetErrorName(int code, const char** name) {
    return code == FROM_A_LATER_DRIVER ? INVALID_VALUE : (*name = "CUDA_ERROR", 0);
}
int cuDeviceGetCount(int* count) { return *count = 2, 0; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, 0; }
int cuDeviceGetName(char* name, int size) { return snprintf(name, (size_t)size, "Stand-in"), 0; }
int cuDeviceGetAttribute(int* value, int attribute) {
    const int known[][2] = {
        {16, 132}, {36, 3201000}, {37, 6016}, {75, capability() / 10}, {76, capability() % 10}, {97, shared_bytes()}};
    for (size_t i = 0; i < sizeof known / sizeof *known; ++i)
        if (known[i][0] == attribute) return *value = known[i][1], 0;
    return INVALID_VALUE;
}

int cuDevicePrimaryCtxRetain(intptr_t* context, int device) { return ++retained, *context = device + 1, 0; }
int cuDevicePrimaryCtxRelease_v2(void) { return --retained, 0; }
int cuCtxGetId(intptr_t context, uint64_t* id) { return *id = (uint64_t)(context + setting("STAND_IN_RESET", 0)), 0; }
int cuCtxGetCurrent(intptr_t* context) { return *context = stack[depth], 0; }
int cuCtxGetDevice(int* device) { return *device = stack[depth] == 2, 0; }
int cuCtxPushCurrent_v2(intptr_t context) { return stack[++depth] = context, 0; }
int cuCtxPopCurrent_v2(intptr_t* context) { return *context = stack[depth--], 0; }
int cuThreadExchangeStreamCaptureMode(void) { return 0; }

static intptr_t context_of(intptr_t stream) { return stream == FOREIGN || stream == GREEN ? stream : stack[depth]; }
int cuStreamGetCtx(intptr_t stream, intptr_t* context) { return *context = context_of(stream), 0; }
int cuStreamGetGreenCtx(intptr_t stream, intptr_t* green) { return *green = context_of(stream) == GREEN, 0; }
int cuGreenCtxGetDevResource(intptr_t green, unsigned* resource) { return (void)green, resource[24] = GREEN_SMS, 0; }
int cuStreamIsCapturing(void* stream, int* status) { return (void)stream, *status = 0, 0; }

int cuCtxSetCurrent(intptr_t context) { return stack[depth] = context, 0; }
int cuMemAlloc_v2(uint64_t* address, size_t bytes) {
    MAY_FAIL;
    return *address = (1ull << 40) + allocated, allocated += bytes, 0;
}
int cuMemGetInfo_v2(size_t* available, size_t* total) {
    return *total = 1ull << 36, *available = *total - allocated, 0;
}
int cuMemFree_v2(void) { return 0; }
int cuMemsetD8_v2(void) { return 0; }
int cuMemcpyHtoDAsync_v2(void) { return 0; }
int cuMemcpyDtoHAsync_v2(void) { return 0; }
int cuStreamCreate(intptr_t* stream) { return ++streams, *stream = CREATED, 0; }
int cuStreamDestroy_v2(void) { return --streams, 0; }
int cuStreamSynchronize(void) {
    MAY_FAIL;
    return 0;
}

int cuModuleLoadData(intptr_t* module, const char* image) {
    MAY_FAIL;
    if (!can_run(image)) return NO_BINARY;
    if (!stack[depth]) return INVALID_CONTEXT;
    return __sync_add_and_fetch(&modules, 1), *module = stack[depth], 0;
}
int cuModuleUnload(intptr_t module) { return module == stack[depth] ? (--modules, 0) : INVALID_CONTEXT; }
char stand_in_last_function[64];
int cuModuleGetFunction(intptr_t* function, intptr_t module, const char* name) {
    snprintf(stand_in_last_function, sizeof stand_in_last_function, "%s", name);
    return *function = module, 0;
}
int cuFuncSetAttribute(intptr_t function, int attribute, int value) {
    MAY_FAIL;
    return (void)function, attribute == 8 && value > shared_bytes() ? INVALID_VALUE : 0;
}
int cuOccupancyMaxActiveClusters(int* count, intptr_t function, const launch_config* config) {
    (void)function;
    if (config->attributes[1].value[0] > largest_cluster()) return INVALID_CLUSTER_SIZE;
    return *count = 120 / (int)config->attributes[1].value[0], 0;
}

int cuOccupancyMaxPotentialClusterSize(int* size, intptr_t function, const launch_config* config) {
    return (void)function, *size = context_of((intptr_t)config->stream) == GREEN ? GREEN_CLUSTER : 8, 0;
}

int cuPointerGetAttributes(unsigned count, const int* attributes, void** values, uint64_t address) {
    enum { TYPE = 2, DEVICE_POINTER = 3, ORDINAL = 9, IS_PLAIN = 10, START = 11, SIZE = 12, ACCESS = 16 };
    const int owner = address >> 40 <= 3 && !getenv("STAND_IN_FREED") ? (int)(address >> 40) : 0;
    const int is_mapped = owner == 3 || owner == stack[depth] || (owner && getenv("STAND_IN_PEERS"));
    for (unsigned i = 0; i < count; ++i) switch (attributes[i]) {
            case TYPE:
                *(int*)values[i] = owner == 3 ? 1 : owner ? 2 : 0;
                break;
            case ORDINAL:
                *(int*)values[i] = owner - 1;
                break;
            case DEVICE_POINTER:
                *(uint64_t*)values[i] = is_mapped ? address : 0;
                break;
            case ACCESS:
                *(int*)values[i] = is_mapped ? 3 : 0;
                break;
            case START:
                *(uint64_t*)values[i] = address;
                break;
            case SIZE:
                *(uint64_t*)values[i] = (uint64_t)setting("STAND_IN_ALLOCATION", 0);
                break;
            default:
                *(int*)values[i] = attributes[i] == IS_PLAIN;
        }
    return 0;
}

int cuTensorMapEncodeTiled(void* map, int type, unsigned rank, void* base, const uint64_t* extents,
                           const uint64_t* strides, const unsigned* box, const unsigned* steps, int interleave,
                           int swizzle) {
    const unsigned row_bytes = box[0] * (type == 0 ? 1 : type == 1 ? 2 : 4);
    if ((uintptr_t)map % 64 || (uintptr_t)base % 16 || row_bytes % 16 || interleave || (swizzle && row_bytes > 128))
        return INVALID_VALUE;
    for (unsigned i = 0; i < rank; ++i) {
        if (extents[i] < 1 || extents[i] > 1ull << 32 || box[i] < 1 || box[i] > 256 || steps[i] != 1)
            return INVALID_VALUE;
        if (i > 0 && (strides[i - 1] % 16 || strides[i - 1] == 0 || strides[i - 1] >= 1ull << 40)) return INVALID_VALUE;
    }
    return ++maps, 0;
}

int cuTensorMapReplaceAddress(void* map, void* base) {
    MAY_FAIL;
    return (uintptr_t)map % 64 || (uintptr_t)base % 16 ? INVALID_VALUE : 0;
}

int cuLaunchKernelEx(const launch_config* config, intptr_t function) {
    MAY_FAIL;
    const unsigned cluster = config->attribute_count > 1 ? config->attributes[1].value[0] : 1;
    const intptr_t context = context_of((intptr_t)config->stream);
    if (function != (context == GREEN ? 1 : context)) return INVALID_CONTEXT;
    if (context == GREEN && cluster > GREEN_CLUSTER) return INVALID_CLUSTER_SIZE;
    if (config->grid[0] == 0 || config->grid[0] % cluster || cluster > largest_cluster() ||
        config->shared_bytes > (unsigned)shared_bytes())
        return INVALID_VALUE;
    if (config->attribute_count > 0 && capability() < 90) return INVALID_VALUE;
    if (getenv("STAND_IN_QUIET")) return 0;
    printf("launch gpu=%d blocks=%u dependent=%u stream=%d green=%d\n", (int)function - 1, config->grid[0],
           config->attribute_count && config->attributes[0].value[0], (int)(intptr_t)config->stream, context == GREEN);
    return fflush(stdout);
}

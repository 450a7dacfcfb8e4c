// Preloaded, it spoils the last word of one copy from the GPU: the one that CORRUPT_COPY counts from 0.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef union {
    void* address;
    void* (*look_up)(void*, const char*);
    int (*copy)(unsigned char*, uint64_t, size_t, void*);
} function;

static function real_copy;

// A copy to pageable memory is complete when it returns.
static int copy(unsigned char* to, uint64_t from, size_t bytes, void* stream) {
    static int count;
    const int status = real_copy.copy(to, from, bytes, stream);
    if (count++ == atoi(getenv("CORRUPT_COPY"))) to[bytes - 2] ^= 1;
    return status;
}

void* dlsym(void* library, const char* name) {
    const function real = {dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5")}, ours = {.copy = copy};
    if (strcmp(name, "cuMemcpyDtoHAsync_v2") != 0) return real.look_up(library, name);
    real_copy.address = real.look_up(library, name);
    return ours.address;
}

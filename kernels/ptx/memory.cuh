// Loads and stores. Shared memory, a peer block's included, goes by 32-bit address.
#pragma once
#include "base.cuh"

DEVICE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }
DEVICE u32 shared_base() {
    extern __shared__ __align__(1024) u8 dynamic_shared[];
    return shared_address(dynamic_shared);
}
// The offset of 16 bytes in rows of 128, as TMA swizzles them.
DEVICE u32 swizzled_chunk(int row, int chunk) { return row * BLOCK_K + (chunk ^ row % 8) * 16; }
DEVICE u32 in_peer(u32 address, u32 rank) {
    u32 mapped;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
    return mapped;
}

// Makes the compiler work the address out here, and not where it is used.
template <class T>
DEVICE void pin(T*& address) {
    asm volatile("" : "+l"(address));
}

DEVICE float load_shared(u32 from) {
    float v;
    asm volatile("ld.shared.f32 %0, [%1];" : "=f"(v) : "r"(from) : "memory");
    return v;
}
DEVICE u32 load_shared_word(u32 from) { return __float_as_uint(load_shared(from)); }
DEVICE u32 load_shared_half(u32 from) {
    u32 v;
    asm volatile("ld.shared.u16 %0, [%1];" : "=r"(v) : "r"(from) : "memory");
    return v;
}
DEVICE float2 load_shared2(u32 from) {
    float2 v;
    asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(v.x), "=f"(v.y) : "r"(from) : "memory");
    return v;
}
DEVICE float4 load_shared4(u32 from) {
    float4 v;
    asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
                 : "r"(from)
                 : "memory");
    return v;
}
DEVICE float load_from_peer(u32 from) {
    float v;
    asm volatile("ld.shared::cluster.f32 %0, [%1];" : "=f"(v) : "r"(from) : "memory");
    return v;
}
DEVICE int4 load_shared_words(u32 from) {
    int4 v;
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "r"(from)
                 : "memory");
    return v;
}
// Four matrices of 8 rows x 4 words. Lane i gives the address of row i % 8 of matrix i / 8, and lane 4g + c gets word c
// of row g of each.
DEVICE int4 load_matrices(u32 from) {
    int4 v;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "r"(from)
                 : "memory");
    return v;
}
// As 8x8 matrices of 16-bit values, of which a lane gets its two from a column.
DEVICE int4 load_matrices_transposed(u32 from) {
    int4 v;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "r"(from)
                 : "memory");
    return v;
}

DEVICE void store_shared(u32 to, float v) { asm volatile("st.shared.f32 [%0], %1;" ::"r"(to), "f"(v) : "memory"); }
DEVICE void store_shared_half(u32 to, u16 half) {
    asm volatile("st.shared.b16 [%0], %1;" ::"r"(to), "h"(half) : "memory");
}
DEVICE void store_shared2(u32 to, float x, float y) {
    asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(to), "f"(x), "f"(y) : "memory");
}
DEVICE void store_shared4(u32 to, const float* v) {
    asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(to), "f"(v[0]), "f"(v[1]), "f"(v[2]), "f"(v[3])
                 : "memory");
}
DEVICE void store_shared_words(u32 to, int4 v) {
    asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)
                 : "memory");
}
// Four 8x8 matrices of 16-bit values. Lane i gives the address of row i % 8 of matrix i / 8.
DEVICE void store_matrices(u32 to, u32 first, u32 second, u32 third, u32 fourth) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(first), "r"(second),
                 "r"(third), "r"(fourth)
                 : "memory");
}
DEVICE void store_matrices_transposed(u32 to, u32 first, u32 second, u32 third, u32 fourth) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(first),
                 "r"(second), "r"(third), "r"(fourth)
                 : "memory");
}
// Writes four floats to a peer and counts their bytes on its barrier.
DEVICE void send_to_peer(u32 to, const float* v, u32 barrier) {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(to),
        "f"(v[0]), "f"(v[1]), "f"(v[2]), "f"(v[3]), "r"(barrier)
        : "memory");
}
DEVICE void send_to_peer(u32 to, float value, u32 barrier) {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];" ::"r"(to), "f"(value),
                 "r"(barrier)
                 : "memory");
}

// These take their conditions as predicates, for code whose pace a branch would set.
DEVICE void store_word_if(bool wanted, void* to, u32 word) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.u32 [%1], %2;}" ::"r"(int(wanted)), "l"(to),
                 "r"(word));
}
DEVICE void store_words_if(bool wanted, void* to, u32 first, u32 second) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.u32 [%1], {%2, %3};}" ::"r"(int(wanted)),
                 "l"(to), "r"(first), "r"(second));
}
DEVICE void store_half_if(bool wanted, void* to, u16 half) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.u16 [%1], %2;}" ::"r"(int(wanted)), "l"(to),
                 "h"(half));
}
DEVICE void store_byte_if(bool wanted, void* to, u32 byte) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.u8 [%1], %2;}" ::"r"(int(wanted)), "l"(to),
                 "r"(byte)
                 : "memory");
}
DEVICE void store_shared4_if(bool wanted, u32 to, const float* v) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.shared.v4.f32 [%1], {%2, %3, %4, %5};}" ::"r"(int(wanted)),
                 "r"(to), "f"(v[0]), "f"(v[1]), "f"(v[2]), "f"(v[3])
                 : "memory");
}
DEVICE void copy_out_if(bool wanted, void* global, u32 shared) {
    asm volatile(
        "{.reg .pred p; .reg .b32 a, b, c, d; setp.ne.b32 p, %0, 0;"
        " @p ld.shared.v4.b32 {a, b, c, d}, [%2]; @p st.global.v4.b32 [%1], {a, b, c, d};}" ::"r"(int(wanted)),
        "l"(global), "r"(shared)
        : "memory");
}
DEVICE void copy_word_async_if(bool wanted, u32 to, const void* from) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p cp.async.ca.shared.global [%1], [%2], 4;}" ::"r"(int(wanted)),
                 "r"(to), "l"(from)
                 : "memory");
}
// Reads only `bytes` of the 16, and writes zeros for the rest. It does nothing unless `bytes` is positive.
DEVICE void copy_quad_async(u32 to, const void* from, int bytes) {
    asm volatile("{.reg .pred p; setp.gt.s32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16, %2;}" ::"r"(to),
                 "l"(from), "r"(bytes)
                 : "memory");
}
// Unless wanted, it reads nothing and writes zeros.
DEVICE void copy_quad_or_zeros(bool wanted, u32 to, const void* from) {
    asm volatile(
        "{.reg .pred p; setp.eq.b32 p, %0, 0; cp.async.cg.shared.global [%1], [%2], 16, p;}" ::"r"(int(wanted)),
        "r"(to), "l"(from)
        : "memory");
}
// The same for what is read once, and should not push a model's code and small tensors out of L2. If the shared
// address has a uniform part, ptxas 12.9 may write an illegal instruction for it.
DEVICE void stream_quad_or_zeros(bool wanted, u32 to, const void* from) {
    asm volatile(
        "{.reg .pred p; .reg .b64 policy; setp.eq.b32 p, %0, 0; createpolicy.fractional.L2::evict_first.b64 policy;"
        " cp.async.cg.shared.global.L2::cache_hint [%1], [%2], 16, p, policy;}" ::"r"(int(wanted)),
        "r"(to), "l"(from)
        : "memory");
}
DEVICE void copy_quad_if(bool wanted, u32 to, const void* from) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p cp.async.cg.shared.global.L2::256B [%1], [%2], 16;}" ::"r"(
                     int(wanted)),
                 "r"(to), "l"(from)
                 : "memory");
}
// These read the first `bytes`, which may be none, and write zeros for the rest.
DEVICE void copy_part_of_quad(u32 to, const void* from, int bytes) {
    asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}
// With an L2 policy, as TMA takes it. The shared address must have no uniform part; see stream_quad_or_zeros.
DEVICE void copy_part_of_quad_if(bool wanted, u32 to, const void* from, int bytes, u32 policy) {
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %0, 0; @p cp.async.cg.shared.global.L2::cache_hint.L2::128B [%1], [%2], 16, %3, "
        "%4;}" ::"r"(int(wanted)),
        "r"(to), "l"(from), "r"(bytes), "l"(u64(policy) << 32)
        : "memory");
}
// The same for all 16 bytes.
DEVICE void stream_quad(u32 to, const void* from, u32 policy) {
    asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                 "l"(u64(policy) << 32)
                 : "memory");
}
DEVICE void copy_word_or_zeros(bool wanted, u32 to, const void* from) {
    asm volatile("{.reg .pred p; setp.eq.b32 p, %0, 0; cp.async.ca.shared.global [%1], [%2], 4, p;}" ::"r"(int(wanted)),
                 "r"(to), "l"(from)
                 : "memory");
}
DEVICE void copy_part_of_word(u32 to, const void* from, int bytes) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}
DEVICE void close_group_of_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
// Waits for all but the latest `pending` groups, which are up to MOST.
template <int MOST>
DEVICE void finish_groups_of_copies(int pending) {
    if constexpr (MOST > 0)
        if (pending < MOST) return finish_groups_of_copies<MOST - 1>(pending);
    asm volatile("cp.async.wait_group %0;" ::"n"(MOST) : "memory");
}
template <int PENDING>
DEVICE void finish_groups_of_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}
DEVICE void finish_async_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
DEVICE u32 load_half_or_byte(bool half, bool byte, const void* from) {
    u32 bits = 0;
    asm volatile(
        "{.reg .pred p, q; setp.ne.b32 p, %1, 0; setp.ne.b32 q, %2, 0;"
        " @p ld.global.u16 %0, [%3]; @q ld.global.u8 %0, [%3];}"
        : "+r"(bits)
        : "r"(int(half)), "r"(int(byte)), "l"(from)
        : "memory");
    return bits;
}
DEVICE u32 load_word_or_half(bool word, bool half, const void* from) {
    u32 bits = 0;
    asm volatile(
        "{.reg .pred p, q; setp.ne.b32 p, %1, 0; setp.ne.b32 q, %2, 0;"
        " @p ld.global.u32 %0, [%3]; @q ld.global.u16 %0, [%3];}"
        : "+r"(bits)
        : "r"(int(word)), "r"(int(half)), "l"(from)
        : "memory");
    return bits;
}
// L2 fetches the 256 bytes around these sixteen.
DEVICE uint4 load_and_fetch_ahead(const void* from) {
    uint4 v;
    asm volatile("ld.global.L2::256B.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(from)
                 : "memory");
    return v;
}
template <int BYTES>
DEVICE uint2 load_and_fetch_ahead(const void* from) {
    uint2 v = {};
    if constexpr (BYTES == 8)
        asm volatile("ld.global.L2::256B.v2.b32 {%0, %1}, [%2];" : "=r"(v.x), "=r"(v.y) : "l"(from) : "memory");
    if constexpr (BYTES == 4) asm volatile("ld.global.L2::256B.b32 %0, [%1];" : "=r"(v.x) : "l"(from) : "memory");
    if constexpr (BYTES == 2) asm volatile("ld.global.L2::256B.u16 %0, [%1];" : "=r"(v.x) : "l"(from) : "memory");
    return v;
}
// Whoever sees the sum also sees what this thread wrote or saw before.
DEVICE void add_and_release(int* counter, int amount) {
    asm volatile("red.release.gpu.global.add.s32 [%0], %1;" ::"l"(counter), "r"(amount) : "memory");
}
// These 128 bytes are anything afterwards, so L2 need not write them to memory.
DEVICE void discard_line(const void* address) {
    asm volatile("discard.global.L2 [%0], 128;" ::"l"(address) : "memory");
}
// Both are multiples of 16.
DEVICE void prefetch_run_to_l2(const void* address, u32 bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
}
DEVICE void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Short, long and garbage argument structs, on the CPU and model contexts.
#include <ferrogemm.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define REQUIRE(condition)                                                                  \
    do {                                                                                    \
        if (!(condition)) {                                                                 \
            printf("line %d: %s; last error: %s\n", __LINE__, #condition, fg_last_error()); \
            exit(1);                                                                        \
        }                                                                                   \
    } while (0)
#define REFUSED(call, status, words) REQUIRE((call) == (status) && strstr(fg_last_error(), words))

static const uint8_t one = 0x38;
static const float scale = 2;
static float d;

static fg_tensor single(const void* data, uint32_t dtype) { return (fg_tensor){data, dtype, 2, {1, 1}, {1, 1}}; }

static fg_gemm_args valid(void) {
    const fg_operand operand = {.data = single(&one, FG_E4M3), .scales = single(&scale, FG_F32)};
    return (fg_gemm_args){.struct_size = sizeof(fg_gemm_args), .a = operand, .b = operand, .d = single(&d, FG_F32)};
}

static void contexts(void) {
    fg_context* context = NULL;
    fg_context_args args = {.struct_size = 8, .backend = FG_BACKEND_CPU};
    REFUSED(fg_context_create(&args, &context), FG_INVALID, "struct_size is 8");
    args.struct_size = sizeof args;
    REFUSED(fg_context_create(&args, NULL), FG_INVALID, "context is a null pointer");
    REFUSED(fg_context_create(NULL, &context), FG_INVALID, "args is a null pointer");
    args.backend = 77;
    REFUSED(fg_context_create(&args, &context), FG_INVALID, "backend is 77");
    REQUIRE(context == NULL);
    REFUSED(fg_preload(NULL), FG_INVALID, "context is a null pointer");
    REFUSED(fg_device_count(NULL), FG_INVALID, "count is a null pointer");
    fg_context_destroy(NULL);
}

static void sizes_and_reserved_words(const fg_context* cpu) {
    struct {
        fg_gemm_args args;
        uint64_t from_a_later_version;
    } longer = {valid(), 1};
    fg_gemm_args args = valid();
    REFUSED(fg_gemm(NULL, &args, NULL), FG_INVALID, "context is a null pointer");
    REFUSED(fg_gemm(cpu, NULL, NULL), FG_INVALID, "args is a null pointer");
    const uint64_t wrong_sizes[] = {0, offsetof(fg_gemm_args, bias), UINT64_MAX};
    for (int i = 0; i < 3; ++i) {
        args.struct_size = wrong_sizes[i];
        REFUSED(fg_gemm(cpu, &args, NULL), FG_INVALID, "fg_gemm: args.struct_size");
    }
    args = valid(), args.options.flags = 1u << 20;
    REFUSED(fg_gemm(cpu, &args, NULL), FG_UNSUPPORTED, "options.flags");
    args = valid(), args.b.reserved[2] = 1;
    REFUSED(fg_gemm(cpu, &args, NULL), FG_UNSUPPORTED, "b.reserved");
    args = valid(), args.b.packing = 1000;
    REFUSED(fg_gemm(cpu, &args, NULL), FG_UNSUPPORTED, "b.packing");
    args = valid(), args.d.dtype = 99;
    REFUSED(fg_gemm(cpu, &args, NULL), FG_UNSUPPORTED, "d has dtype 99");
    args = valid(), args.bias.data = &scale;
    REFUSED(fg_gemm(cpu, &args, NULL), FG_INVALID, "bias has data but rank 0");
    args = valid(), args.c.rank = 5;
    REFUSED(fg_gemm(cpu, &args, NULL), FG_INVALID, "c has rank 5");
    longer.args.struct_size = sizeof longer;
    REFUSED(fg_gemm(cpu, &longer.args, NULL), FG_UNSUPPORTED, "this version does not know");
    REQUIRE(d == 0);
    longer.from_a_later_version = 0;
    REQUIRE(fg_gemm(cpu, &longer.args, NULL) == FG_OK && d == 4);
}

static void an_operands_extension(const fg_context* cpu, const fg_context* gpu) {
    struct {
        fg_operand_extension known;
        uint64_t from_a_later_version;
    } more = {{.struct_size = sizeof more, .global_scales = {&scale, FG_F32, 1, {1}, {1}}}, 0};
    fg_plan_info plan = {.struct_size = sizeof plan};
    fg_gemm_args args = valid();
    args.b.extension = &more.known;
    REQUIRE(fg_gemm(cpu, &args, NULL) == FG_OK && d == 8);
    REQUIRE(fg_gemm_query(gpu, &args, &plan) == FG_OK && strstr(plan.kernel, "_e4m3"));
    more.from_a_later_version = 1;
    REFUSED(fg_gemm(cpu, &args, NULL), FG_UNSUPPORTED, "b.extension sets fields");
    more.known.struct_size = 0;
    REFUSED(fg_gemm(cpu, &args, NULL), FG_INVALID, "b.extension.struct_size");
}

static void outputs(const fg_context* cpu) {
    struct {
        fg_plan_info info;
        uint64_t from_a_later_version, guard;
    } longer = {{.struct_size = 16, .slow = 9}, 9, 9};
    const fg_gemm_args args = valid();
    REFUSED(fg_gemm_query(cpu, &args, &longer.info), FG_INVALID, "info.struct_size is 16");
    REQUIRE(longer.info.slow == 9);
    longer.info.struct_size = sizeof longer.info + 8;
    REQUIRE(fg_gemm_query(cpu, &args, &longer.info) == FG_OK && strcmp(longer.info.path, "cpu") == 0);
    REQUIRE(longer.from_a_later_version == 0 && longer.guard == 9);
    REQUIRE(fg_gemm_query(cpu, &args, NULL) == FG_OK);
}

static void garbage(const fg_context* model) {
    const int64_t extremes[] = {0, 1, 2, -1, 128, 1 << 30, 1LL << 31, 1LL << 56, INT64_MAX, INT64_MIN};
    const size_t first = offsetof(fg_gemm_args, a) / 8, words = sizeof(fg_gemm_args) / 8;
    int accepted = 0, refused = 0;
    srand(1);
    for (int trial = 0; trial < 200000; ++trial) {
        fg_gemm_args args = valid();
        for (int changes = 1 + rand() % 6; changes > 0; --changes)
            memcpy((char*)&args + 8 * (first + (size_t)rand() % (words - first)), &extremes[rand() % 10], 8);
        args.a.extension = args.b.extension = NULL;  // it would be followed
        const fg_status status = fg_gemm_query(model, &args, NULL);
        REQUIRE(status == FG_OK || status == FG_INVALID || status == FG_UNSUPPORTED);
        // A model context validates the pointers too before it declines to run.
        REQUIRE(fg_gemm(model, &args, NULL) != FG_INTERNAL_ERROR);
        ++*(status == FG_OK ? &accepted : &refused);
    }
    REQUIRE(accepted > 1000 && refused > 1000);
}

int main(void) {
    fg_context *cpu, *model;
    fg_context_args args = {.struct_size = sizeof args, .backend = FG_BACKEND_CPU, .model = "h200"};
    REQUIRE(strcmp(fg_last_error(), "") == 0);
    REQUIRE(fg_context_create(&args, &cpu) == FG_OK);
    args.backend = FG_BACKEND_MODEL;
    REQUIRE(fg_context_create(&args, &model) == FG_OK);
    contexts();
    sizes_and_reserved_words(cpu);
    outputs(cpu);
    an_operands_extension(cpu, model);
    garbage(model);
    fg_context_destroy(cpu);
    fg_context_destroy(model);
    puts("ok");
    return 0;
}

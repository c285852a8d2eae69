#include "daemon/kernels/kernels.h"
#include "tests/unit/support.h"

#define CAPACITY 128

/* Targets have room past the end of the fold, to show that it is left alone. */
struct arrays {
    double inputs[MAX_BATCH][CAPACITY];
    double targets[MAX_AVERAGES][CAPACITY];
};

static double random_weight(void)
{
    static const double special[] = {0, 1, 1 - 1e-12, 1e-60};
    return random_below(3) ? random_bits() * 0x1p-32 : special[random_below(COUNT_OF(special))];
}

static struct fold_task random_task(struct arrays *arrays, enum dtype dtype, size_t batch)
{
    struct fold_task task = {
        .dtype = dtype, .input_count = batch, .target_count = 1 + random_below(MAX_AVERAGES)};
    for (size_t k = 0; k < batch; k++)
        random_floats(dtype, arrays->inputs[k], CAPACITY);
    for (size_t t = 0; t < task.target_count; t++) {
        struct fold_target *target = &task.targets[t];
        target->wide = dtype == DTYPE_F64 || random_below(2);
        random_floats(target->wide ? DTYPE_F64 : DTYPE_F32, arrays->targets[t], CAPACITY);
        for (size_t k = 0; k < batch; k++) {
            target->weights[k] = random_weight();
            target->narrow_weights[k] = (float)target->weights[k];
        }
    }
    return task;
}

static void fold_into(const struct kernels *kernels, struct fold_task *task, struct arrays *arrays,
                      size_t begin, size_t end)
{
    static struct journal journal;
    journal.mark = 0;
    task->journal = &journal;
    for (size_t k = 0; k < task->input_count; k++)
        task->inputs[k] = arrays->inputs[k];
    for (size_t t = 0; t < task->target_count; t++)
        task->targets[t].values = arrays->targets[t];
    kernels->fold(task, begin, end);
}

static void check_fold(const struct kernels *kernels, enum dtype dtype, size_t batch, size_t length)
{
    static struct arrays expected;
    static struct arrays actual;
    struct fold_task task = random_task(&expected, dtype, batch);
    size_t begin = BLOCK * random_below(3);
    actual = expected;
    fold_into(&kernels_plain, &task, &expected, begin, begin + length);
    fold_into(kernels, &task, &actual, begin, begin + length);
    assert_memory_equal(&actual, &expected, sizeof actual);

    /* What the journal undoes, folding again restores. */
    kernels->fold(&task, journal_undo(&task, begin, begin + length), begin + length);
    assert_memory_equal(&actual, &expected, sizeof actual);
}

TEST(every_set_folds_to_the_bits_of_plain_c)
{
    random_begin();
    for (size_t set = 0; kernels_supported(set); set++)
        for (enum dtype dtype = DTYPE_F16; dtype <= DTYPE_F64; dtype++)
            for (size_t batch = 1; batch <= MAX_BATCH; batch++)
                for (size_t length = 0; length <= 4 * BLOCK + 3; length++)
                    check_fold(kernels_supported(set), dtype, batch, length);
}

TEST(plain_c_blends_copies_and_holds)
{
    const float x[] = {2, 1e-30F};
    float blended[] = {1, 0};
    float held[] = {1, -1};
    double copied[] = {1, 1e30};
    struct journal journal = {0};
    struct fold_task task = {
        DTYPE_F32, {x},
        1,         {{blended, false, {0.25}, {0.25F}}, {held, false, {0}, {0}}, {copied, true, {1}, {1}}},
        3,         &journal};
    kernels_plain.fold(&task, 0, 2);
    assert_true(blended[0] == 1.25F && blended[1] == x[1] / 4);
    assert_true(held[0] == 1 && held[1] == -1);
    assert_true(copied[0] == 2 && copied[1] == x[1]);
}

TEST(a_mark_outside_the_lane_undoes_nothing)
{
    static const uint64_t marks[] = {0, 1, 4, UINT64_MAX};
    float values[3 * BLOCK] = {0};
    struct journal journal;
    memset(journal.saved, 0xff, sizeof journal.saved);
    struct fold_task task = {.targets = {{values}}, .target_count = 1, .journal = &journal};
    for (size_t i = 0; i < COUNT_OF(marks); i++) {
        journal.mark = marks[i];
        assert_int_equal(journal_undo(&task, BLOCK, 3 * BLOCK), BLOCK);
        assert_memory_equal(values, (float[3 * BLOCK]){0}, sizeof values);
    }
}

static void check_convert(const struct kernels *kernels, enum dtype to, enum dtype from, const void *in,
                          size_t count)
{
    size_t bytes = (count + BLOCK) * dtype_bytes(to);
    char *expected = block_new(bytes);
    char *actual = block_new(bytes);
    kernels_plain.convert(to, expected, from, in, count);
    kernels->convert(to, actual, from, in, count);
    CHECK(memcmp(actual, expected, bytes) == 0, "%s differs on %zu values from %s to %s", kernels->name,
          count, dtype_name(from), dtype_name(to));
    free(expected);
    free(actual);
}

TEST(every_set_converts_any_bits_as_plain_c_does)
{
    enum {
        COUNT = 65536
    };
    uint16_t *in = (uint16_t *)block_new(COUNT * sizeof(double));
    random_begin();
    random_bytes(in, COUNT * sizeof(double));
    for (size_t i = 0; i < COUNT; i++)
        in[i] = (uint16_t)i;
    for (size_t set = 0; kernels_supported(set); set++) {
        for (size_t pair = 0; pair < FLOAT_DTYPE_COUNT * FLOAT_DTYPE_COUNT; pair++) {
            enum dtype to = (enum dtype)(pair / FLOAT_DTYPE_COUNT);
            enum dtype from = (enum dtype)(pair % FLOAT_DTYPE_COUNT);
            check_convert(kernels_supported(set), to, from, in, COUNT);
            for (size_t count = 0; count < 20; count++)
                check_convert(kernels_supported(set), to, from, in + COUNT, count);
        }
    }
    free(in);
}

TEST(a_set_is_chosen_by_name_or_by_speed)
{
    const struct kernels *kernels;
    assert_ok(kernels_choose(NULL, &kernels, &err));
    assert_ptr_equal(kernels, kernels_supported(0));
    assert_ok(kernels_choose("plain", &kernels, &err));
    assert_ptr_equal(kernels, &kernels_plain);
    assert_refused(kernels_choose("abacus", &kernels, &err), STATUS_INVALID, "plain");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_set_folds_to_the_bits_of_plain_c),
        cmocka_unit_test(plain_c_blends_copies_and_holds),
        cmocka_unit_test(a_mark_outside_the_lane_undoes_nothing),
        cmocka_unit_test(every_set_converts_any_bits_as_plain_c_does),
        cmocka_unit_test(a_set_is_chosen_by_name_or_by_speed),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

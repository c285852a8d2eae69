#include "daemon/average/lanes.h"

/* A lane is a whole number of these: long enough to be worth handing to a worker. */
#define GRAIN_SCALARS 262144

static size_t scalar_count(const struct layout *layout, const struct placement *placement, size_t index)
{
    const struct section *section = &layout->sections[index];
    if (placement->dtype[index] == DTYPE_NONE)
        return 0;
    return section->count * (dtype_bytes(section->dtype) / dtype_bytes(dtype_scalar(section->dtype)));
}

void lanes_cut(struct lanes *lanes, const struct layout *layout, const struct placement *placement)
{
    size_t total = 0;
    for (size_t i = 0; i < layout->section_count; i++)
        total += scalar_count(layout, placement, i);
    size_t length = (total / TARGET_LANES / GRAIN_SCALARS + 1) * GRAIN_SCALARS;

    lanes->count = 0;
    for (size_t i = 0; i < layout->section_count; i++) {
        size_t count = scalar_count(layout, placement, i);
        for (size_t begin = 0; begin < count; begin += length) {
            REQUIRE(lanes->count < MAX_LANES);
            lanes->items[lanes->count++] =
                (struct lane){i, begin, count - begin < length ? count : begin + length};
        }
    }
}

#include "daemon/system/budget.h"

#include "proto/resources.h"
#include "proto/text.h"

uint64_t budget_free_bytes(const struct budget *budget)
{
    uint64_t host_bytes = resources_free_bytes("");
    uint64_t own_bytes = budget->limit_bytes - budget->used_bytes;
    return host_bytes < own_bytes ? host_bytes : own_bytes;
}

enum status budget_check(const struct budget *budget, uint64_t needed_bytes, struct error *err)
{
    uint64_t free_bytes = budget->limit_bytes - budget->used_bytes;
    if (needed_bytes > free_bytes)
        return error_set(
            err, STATUS_NO_MEMORY,
            "it needs %s, but %s of the daemon's %s is free; raise --max-memory, use fewer averages "
            "or slots, or remove a finished run with 'polyak rm'",
            size_text(needed_bytes).chars, size_text(free_bytes).chars, size_text(budget->limit_bytes).chars);
    uint64_t host_bytes = resources_free_bytes("");
    if (needed_bytes > host_bytes)
        return error_set(
            err, STATUS_NO_MEMORY,
            "it needs %s, but the daemon's host or cgroup has %s free; use fewer averages or slots",
            size_text(needed_bytes).chars, size_text(host_bytes).chars);
    return STATUS_OK;
}

enum status charge_init(struct charge *charge, struct budget *budget, uint64_t bytes, struct error *err)
{
    *charge = (struct charge){.budget = budget};
    return charge_raise(charge, bytes, err);
}

enum status charge_raise(struct charge *charge, uint64_t bytes, struct error *err)
{
    if (bytes <= charge->bytes)
        return STATUS_OK;
    struct budget *budget = charge->budget;
    uint64_t needed_bytes = bytes - charge->bytes;
    TRY(budget_check(budget, needed_bytes, err));
    budget->used_bytes += needed_bytes;
    charge->bytes = bytes;
    return STATUS_OK;
}

void charge_fini(struct charge *charge)
{
    if (charge->budget)
        charge->budget->used_bytes -= charge->bytes;
    *charge = (struct charge){0};
}

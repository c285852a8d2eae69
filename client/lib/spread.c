#include "client/lib/spread.h"

#include "proto/host.h"

#include <stdatomic.h>

#define MAX_HELPERS 3
#define STRIDE_BYTES (UINT64_C(2) << 20)
#define BYTES_PER_THREAD (4 * STRIDE_BYTES)

struct task {
    void (*work)(void *context, uint64_t begin, uint64_t end);
    void *context;
    uint64_t bytes;
    _Atomic uint64_t next;
};

/* Strides are claimed one by one, so a thread that gets no CPU holds nobody up for long. */
static void *take_strides(void *argument)
{
    struct task *task = argument;
    for (uint64_t begin; (begin = atomic_fetch_add(&task->next, STRIDE_BYTES)) < task->bytes;)
        task->work(task->context, begin,
                   task->bytes - begin < STRIDE_BYTES ? task->bytes : begin + STRIDE_BYTES);
    return NULL;
}

void spread(uint64_t bytes, uint64_t load_bytes, void (*work)(void *context, uint64_t begin, uint64_t end),
            void *context)
{
    struct task task = {work, context, bytes, 0};
    pthread_t helpers[MAX_HELPERS];
    size_t count = 0;
    while (count < MAX_HELPERS && (count + 2) * BYTES_PER_THREAD <= load_bytes &&
           count + 2 <= host_cpu_count() &&
           host_thread_start(&helpers[count], "polyak-copy", take_strides, &task))
        count++;
    take_strides(&task);
    while (count > 0)
        pthread_join(helpers[--count], NULL);
}

#include "daemon/service.h"

#include "daemon/activation.h"

#include <stdlib.h>
#include <unistd.h>

#ifdef HAVE_SYSTEMD
#include <systemd/sd-daemon.h>
#endif

#define MORE_TIME "EXTEND_TIMEOUT_USEC=60000000"
#define MORE_TIME_EVERY_MS 1000
#define FEEDS_PER_WATCHDOG 4

#ifdef HAVE_SYSTEMD

static void notify(const char *state)
{
    sd_notify(0, state);
}

static uint64_t watchdog_us(void)
{
    uint64_t microseconds;
    return sd_watchdog_enabled(0, &microseconds) > 0 ? microseconds : 0;
}

static enum status take_sockets(struct options *options, struct error *err)
{
    int count = sd_listen_fds(1);
    if (count < 0)
        return error_set(err, STATUS_INVALID, "LISTEN_PID and LISTEN_FDS do not describe open descriptors");
    return activation_adopt(options, SD_LISTEN_FDS_START, (size_t)count, err);
}

#else

static void notify(const char *state)
{
    (void)state;
}

static uint64_t watchdog_us(void)
{
    return 0;
}

/* Otherwise the sockets' clients would wait for an answer that never comes. */
static enum status take_sockets(struct options *options, struct error *err)
{
    (void)options;
    const char *pid = getenv("LISTEN_PID");
    if (pid && strtol(pid, NULL, 10) == getpid())
        return error_set(err, STATUS_INVALID,
                         "this polyakd was built without systemd support and cannot take its sockets; "
                         "build one with meson and -Dsystemd=enabled");
    return STATUS_OK;
}

#endif

enum status service_take_sockets(struct options *options, struct error *err)
{
    return options->is_private ? STATUS_OK : take_sockets(options, err);
}

void service_init(struct service *service, uv_loop_t *loop, bool is_private)
{
    service->enabled = !is_private;
    uv_timer_init(loop, &service->timer);
    uv_unref((uv_handle_t *)&service->timer);
}

static void feed_watchdog(uv_timer_t *timer)
{
    (void)timer;
    notify("WATCHDOG=1");
}

void service_ready(struct service *service)
{
    if (!service->enabled)
        return;
    notify("READY=1");
    uint64_t limit_us = watchdog_us();
    if (limit_us > 0)
        uv_timer_start(&service->timer, feed_watchdog, 0, limit_us / 1000 / FEEDS_PER_WATCHDOG + 1);
}

static void ask_for_time(uv_timer_t *timer)
{
    (void)timer;
    notify(MORE_TIME);
}

void service_stopping(struct service *service)
{
    if (!service->enabled)
        return;
    notify("STOPPING=1\n" MORE_TIME);
    uv_timer_start(&service->timer, ask_for_time, MORE_TIME_EVERY_MS, MORE_TIME_EVERY_MS);
}

void service_fini(struct service *service)
{
    uv_close((uv_handle_t *)&service->timer, NULL);
}

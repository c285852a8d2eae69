#include "daemon/activation.h"

#include <fcntl.h>
#include <netdb.h>
#include <string.h>
#include <sys/socket.h>

#define MAX_SOCKETS (2 * (size_t)MAX_ENDPOINTS)

struct bound_socket {
    int fd;
    bool is_handoff;
    char endpoint[MAX_ENDPOINT_BYTES + 1]; /* that it belongs to */
};

static int socket_option(int fd, int name)
{
    int value = -1;
    socklen_t size = sizeof value;
    return getsockopt(fd, SOL_SOCKET, name, &value, &size) == 0 ? value : -1;
}

static enum status name_ipc(struct bound_socket *bound, const struct sockaddr_un *address, struct error *err)
{
    const char *path = address->sun_path;
    size_t length = strnlen(path, sizeof address->sun_path);
    size_t suffix = bound->is_handoff ? strlen(HANDOFF_SUFFIX) : 0;
    if (length == 0)
        return error_set(err, STATUS_INVALID,
                         "an activated socket is abstract, so no file mode protects it; give it a path");
    if (length <= suffix || memcmp(path + length - suffix, HANDOFF_SUFFIX, suffix) != 0)
        return error_set(err, STATUS_INVALID,
                         "the path of the activated packet socket '%.*s' must end in " HANDOFF_SUFFIX,
                         (int)length, path);
    snprintf(bound->endpoint, sizeof bound->endpoint, IPC_PREFIX "%.*s", (int)(length - suffix), path);
    return STATUS_OK;
}

static enum status name_tcp(struct bound_socket *bound, const struct sockaddr *address, socklen_t size,
                            struct error *err)
{
    char host[128];
    char port[8];
    if (getnameinfo(address, size, host, sizeof host, port, sizeof port, NI_NUMERICHOST | NI_NUMERICSERV))
        return error_set(err, STATUS_INVALID, "cannot read the address of activated socket %d", bound->fd);
    snprintf(bound->endpoint, sizeof bound->endpoint,
             address->sa_family == AF_INET6 ? TCP_PREFIX "[%s]:%s" : TCP_PREFIX "%s:%s", host, port);
    return STATUS_OK;
}

static enum status inspect(struct bound_socket *bound, int fd, struct error *err)
{
    union {
        struct sockaddr any;
        struct sockaddr_un local;
        struct sockaddr_storage room;
    } address = {.room = {0}};
    socklen_t size = sizeof address;
    int type = socket_option(fd, SO_TYPE);
    *bound = (struct bound_socket){.fd = fd, .is_handoff = type == SOCK_SEQPACKET};
    if (socket_option(fd, SO_ACCEPTCONN) == 1 && getsockname(fd, &address.any, &size) == 0 &&
        fcntl(fd, F_SETFL, O_NONBLOCK) == 0) {
        sa_family_t family = address.any.sa_family;
        if (family == AF_UNIX)
            return name_ipc(bound, &address.local, err);
        if ((family == AF_INET || family == AF_INET6) && type == SOCK_STREAM)
            return name_tcp(bound, &address.any, size, err);
    }
    return error_set(err, STATUS_INVALID,
                     "activated descriptor %d is no listening Unix or TCP socket; use ListenStream= and "
                     "ListenSequentialPacket=, with Accept=no",
                     fd);
}

/* The other half of an ipc endpoint. */
static enum status find_partner(const struct bound_socket *all, size_t count, const struct bound_socket *one,
                                int *fd, struct error *err)
{
    for (size_t i = 0; i < count; i++) {
        if (all[i].is_handoff != one->is_handoff && strcmp(all[i].endpoint, one->endpoint) == 0) {
            *fd = all[i].fd;
            return STATUS_OK;
        }
    }
    return error_set(err, STATUS_INVALID, "%s needs two activated sockets; add %s=%s%s to the socket unit",
                     one->endpoint, one->is_handoff ? "ListenStream" : "ListenSequentialPacket",
                     endpoint_path(one->endpoint), one->is_handoff ? "" : HANDOFF_SUFFIX);
}

enum status activation_adopt(struct options *options, int first_fd, size_t count, struct error *err)
{
    struct bound_socket all[MAX_SOCKETS];
    if (count > MAX_SOCKETS)
        return error_set(err, STATUS_INVALID, "%zu sockets were activated; the limit is %d endpoints", count,
                         MAX_ENDPOINTS);
    for (size_t i = 0; i < count; i++)
        TRY(inspect(&all[i], first_fd + (int)i, err));
    for (size_t i = 0; i < count; i++) {
        int partner_fd = -1;
        if (endpoint_path(all[i].endpoint))
            TRY(find_partner(all, count, &all[i], &partner_fd, err));
        if (!all[i].is_handoff)
            TRY(options_add_activated(options, all[i].endpoint, all[i].fd, partner_fd, err));
    }
    return STATUS_OK;
}

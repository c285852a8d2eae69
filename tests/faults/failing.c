/* Preloaded into a program, makes its Nth allocation or its Nth write fail.
 *
 * $POLYAK_COUNTDOWN names a file that holds a struct countdown, which the test maps too. Only calls from the
 * program, libpolyak, jansson and protobuf-c count: libzmq and libuv abort when memory runs out. */
#include <errno.h>
#include <fcntl.h>
#include <link.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

enum kind {
    KIND_NONE,
    KIND_ALLOCATION,
    KIND_WRITE
};

struct countdown {
    _Atomic int64_t kind;
    _Atomic int64_t fail_at; /* from 1; 0 only counts */
    _Atomic int64_t calls;
};

static struct countdown *countdown;
static struct {
    uintptr_t begin, bytes;
} counted[16];
static size_t counted_count;

static int note_code(struct dl_phdr_info *info, size_t size, void *context)
{
    (void)size;
    (void)context;
    const char *name = info->dlpi_name;
    if (*name && !strstr(name, "libpolyak") && !strstr(name, "libjansson") && !strstr(name, "libprotobuf-c"))
        return 0;
    for (size_t i = 0; i < info->dlpi_phnum && counted_count < sizeof counted / sizeof counted[0]; i++) {
        if (info->dlpi_phdr[i].p_type != PT_LOAD || !(info->dlpi_phdr[i].p_flags & PF_X))
            continue;
        counted[counted_count].begin = info->dlpi_addr + info->dlpi_phdr[i].p_vaddr;
        counted[counted_count++].bytes = info->dlpi_phdr[i].p_memsz;
    }
    return 0;
}

__attribute__((constructor)) static void start(void)
{
    const char *path = getenv("POLYAK_COUNTDOWN");
    int fd = path ? open(path, O_RDWR | O_CLOEXEC) : -1;
    void *memory = mmap(NULL, sizeof *countdown, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (memory == MAP_FAILED)
        abort();
    close(fd);
    dl_iterate_phdr(note_code, NULL);
    countdown = memory;
}

static bool fails(enum kind kind, const void *caller)
{
    bool ours = false;
    for (size_t i = 0; i < counted_count; i++)
        ours |= (uintptr_t)caller - counted[i].begin < counted[i].bytes;
    if (!ours || !countdown || countdown->kind != kind || ++countdown->calls != countdown->fail_at)
        return false;
    errno = kind == KIND_WRITE ? ENOSPC : ENOMEM;
    return true;
}

#define FAILS(kind) fails((kind), __builtin_return_address(0))

/* Begins a function that takes the place of the C library's `symbol`. */
#define REPLACE(symbol, type, ...)                                                                           \
    __attribute__((visibility("default"))) type failing_##symbol(__VA_ARGS__) __asm__(#symbol);              \
    type failing_##symbol(__VA_ARGS__)

/* Not through dlsym(), which allocates. */
void *real_malloc(size_t bytes) __asm__("__libc_malloc");
void *real_calloc(size_t count, size_t bytes) __asm__("__libc_calloc");
void *real_realloc(void *old, size_t bytes) __asm__("__libc_realloc");

REPLACE(malloc, void *, size_t bytes)
{
    return FAILS(KIND_ALLOCATION) ? NULL : real_malloc(bytes);
}

REPLACE(calloc, void *, size_t count, size_t bytes)
{
    return FAILS(KIND_ALLOCATION) ? NULL : real_calloc(count, bytes);
}

REPLACE(realloc, void *, void *old, size_t bytes)
{
    return FAILS(KIND_ALLOCATION) ? NULL : real_realloc(old, bytes);
}

REPLACE(strdup, char *, const char *text)
{
    return FAILS(KIND_ALLOCATION) ? NULL : strndup(text, strlen(text));
}

REPLACE(memfd_create, long, const char *name, unsigned flags)
{
    return FAILS(KIND_ALLOCATION) ? -1 : syscall(SYS_memfd_create, name, flags);
}

REPLACE(mmap64, long, void *address, size_t bytes, int protection, int flags, int fd, off_t offset)
{
    return FAILS(KIND_ALLOCATION) ? -1 : syscall(SYS_mmap, address, bytes, protection, flags, fd, offset);
}

/* Writes only half of what is long, so that a failure also comes in the middle. */
REPLACE(pwrite64, long, int fd, const void *bytes, size_t length, off_t offset)
{
    return FAILS(KIND_WRITE) ? -1
                             : syscall(SYS_pwrite64, fd, bytes, length > 128 ? length / 2 : length, offset);
}

/* Syncs nothing: the machine stays up, and the tests are quicker. */
REPLACE(fsync, int, int fd)
{
    (void)fd;
    return FAILS(KIND_WRITE) ? -1 : 0;
}

REPLACE(rename, long, const char *from, const char *to)
{
    return FAILS(KIND_WRITE) ? -1 : syscall(SYS_renameat2, AT_FDCWD, from, AT_FDCWD, to, 0);
}

REPLACE(linkat, long, int from_folder, const char *from, int to_folder, const char *to, int flags)
{
    return FAILS(KIND_WRITE) ? -1 : syscall(SYS_linkat, from_folder, from, to_folder, to, flags);
}

REPLACE(mkdir, long, const char *path, mode_t mode)
{
    return FAILS(KIND_WRITE) ? -1 : syscall(SYS_mkdirat, AT_FDCWD, path, mode);
}

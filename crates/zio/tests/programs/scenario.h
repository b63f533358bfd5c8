/* What the scenario programs share. Each takes a scenario's name, and aborts at the first surprise. */
#define _GNU_SOURCE
#include <assert.h>
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <setjmp.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#define PAGE ((size_t)getpagesize())
#define SIZE ((size_t)1 << 20)
#define COUNT(array) (sizeof(array) / sizeof *(array))

typedef struct {
    const char *name;
    void (*run)(void);
} Scenario;

#define SCENARIO(name) {#name, name}
#define MAIN(...)                                                              \
    int main(int argc, char **argv) {                                          \
        const Scenario all[] = {__VA_ARGS__};                                  \
        for (size_t i = 0; argc == 2 && i < COUNT(all); i++)                   \
            if (!strcmp(argv[1], all[i].name)) return all[i].run(), 0;         \
        return 2;                                                              \
    }

/* A system call that bypasses libc, as Go's and liburing's do. Its sixth argument is zero. */
static inline long bare(long number, long a, long b, long c, long d, long e) {
#ifdef __x86_64__
    register long r10 __asm__("r10") = d, r8 __asm__("r8") = e, r9 __asm__("r9") = 0;
    __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9) : "rcx", "r11", "memory");
    return number;
#else
    register long x8 __asm__("x8") = number, x0 __asm__("x0") = a, x1 __asm__("x1") = b;
    register long x2 __asm__("x2") = c, x3 __asm__("x3") = d, x4 __asm__("x4") = e, x5 __asm__("x5") = 0;
    __asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2), "r"(x3), "r"(x4), "r"(x5) : "memory");
    return x0;
#endif
}

static inline char *map_as(size_t size, int flags, int fd) {
    char *start = mmap(0, size, PROT_READ | PROT_WRITE, flags, fd, 0);
    assert(start != MAP_FAILED);
    return start;
}

static inline char *map(size_t size) { return map_as(size, MAP_PRIVATE | MAP_ANONYMOUS, -1); }

/* Message `seed` has this byte at `offset`. None is zero, so a lost page always shows. */
static inline char byte_of(int seed, size_t offset) { return (char)((offset * 2654435761u >> 13) + seed) | 1; }

static inline void paint(char *buffer, size_t size, int seed) {
    for (size_t at = 0; at < size; at++) buffer[at] = byte_of(seed, at);
}

static inline int holds(const volatile char *buffer, size_t size, int seed) {
    for (size_t at = 0; at < size; at++)
        if (buffer[at] != byte_of(seed, at)) return 0;
    return 1;
}

/* A fork that zIO does not intercept. */
static inline pid_t fork_unseen(void) { return bare(SYS_clone, SIGCHLD, 0, 0, 0, 0); }

static inline int is_zero(const volatile char *buffer, size_t size) {
    for (size_t at = 0; at < size; at++)
        if (buffer[at]) return 0;
    return 1;
}

/* A file that holds message `seed`. */
static inline int file_of(size_t size, int seed) {
    int file = memfd_create("message", MFD_CLOEXEC);
    assert(!ftruncate(file, size));
    char *bytes = map_as(size, MAP_SHARED, file);
    paint(bytes, size, seed);
    munmap(bytes, size);
    return file;
}

/* A new buffer into which message `seed` has been read. */
static inline char *input(size_t size, int seed) {
    char *buffer = map(size);
    int file = file_of(size, seed);
    assert(read(file, buffer, size) == (ssize_t)size && !close(file));
    return buffer;
}

static inline int is_absent(const char *address) {
    unsigned char resident;
    assert(!mincore((void *)((uintptr_t)address & -PAGE), PAGE, &resident));
    return !(resident & 1);
}

/* Copies message `seed` to `buffer`, and insists that the copy was skipped. */
static inline char *elide_into(char *buffer, size_t size, int seed) {
    char *source = input(size, seed);
    memcpy(buffer, source, size);
    munmap(source, size);
    assert(is_absent(buffer + size / 2));
    return buffer;
}

static inline char *elided(int seed) { return elide_into(map(SIZE), SIZE, seed); }

/* Whether writing `buffer` puts message `seed` in a file. */
static inline int writes_as(const char *buffer, size_t size, int seed) {
    int file = memfd_create("output", 0);
    assert(write(file, buffer, size) == (ssize_t)size);
    char *written = map_as(size, MAP_SHARED, file);
    int right = holds(written, size, seed);
    munmap(written, size), close(file);
    return right;
}

static inline int succeeds(pid_t child) {
    int status;
    return waitpid(child, &status, __WALL) == child && status == 0;
}

static inline size_t mapped_bytes(void) {
    size_t pages;
    FILE *file = fopen("/proc/self/statm", "r");
    assert(fscanf(file, "%zu", &pages) == 1 && !fclose(file));
    return pages * PAGE;
}

static inline int entries_in(const char *path) {
    int count = 0;
    DIR *directory = opendir(path);
    for (struct dirent *entry; (entry = readdir(directory));) count += entry->d_name[0] != '.';
    closedir(directory);
    return count;
}

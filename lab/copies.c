// Copies input in ways that zIO would skip, while the kernel does something to the pages, and checks every byte.
//
// Usage: copies pinned|swapped
#include <assert.h>
#include <linux/io_uring.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

enum { HUGE_PAGE = 2 << 20, LENGTH = 512 << 10, ROUNDS = 24 };

static unsigned char byte_at(int round, int offset) {
    return round + offset + offset / 251;
}

static void receive(int file, unsigned char *into, int round) {
    static unsigned char sent[LENGTH];
    for (int i = 0; i < LENGTH; i++) sent[i] = byte_at(round, i);
    assert(pwrite(file, sent, LENGTH, 0) == LENGTH && lseek(file, 0, SEEK_SET) == 0);
    assert(read(file, into, LENGTH) == LENGTH);
}

static void check(const unsigned char *bytes, int round) {
    for (int i = 0; i < LENGTH; i++) assert(bytes[i] == byte_at(round, i));
}

static unsigned char *huge_page(void) {
    unsigned char *page = aligned_alloc(HUGE_PAGE, HUGE_PAGE);
    return memset(page, 1, HUGE_PAGE);
}

static void pin_start(void *page) {
    int ring = syscall(SYS_io_uring_setup, 1, &(struct io_uring_params){0});
    assert(!syscall(SYS_io_uring_register, ring, IORING_REGISTER_BUFFERS, &(struct iovec){page, 4096}, 1));
}

int main(int count, char **words) {
    int is_pinned = count == 2 && !strcmp(words[1], "pinned"), file = syscall(SYS_memfd_create, "input", 0);
    unsigned char *pages[] = {huge_page(), huge_page(), huge_page()};
    unsigned char *input = pages[0] + LENGTH, *copy = pages[1] + LENGTH, *second = pages[2] + LENGTH;
    if (is_pinned) pin_start(pages[1]);
    for (int round = 0; round < ROUNDS; round++) {
        receive(file, input, round);
        for (int i = 0; i < 3 && !is_pinned; i++) assert(!madvise(pages[i], HUGE_PAGE, MADV_PAGEOUT));
        memcpy(copy, input, LENGTH);
        memcpy(second, copy, LENGTH);
        if (round % 4 == 3) check(second, round), check(copy, round), check(input, round);
    }
}

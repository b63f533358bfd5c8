// A library that, once every constructor has run, checks the program's heap and ends it in place of `main`.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <malloc.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SOUND = 77, SIZES = 70, EACH = 24 };

// A chunk that was freed twice, or written to after it was freed, shows as a crash or as two that overlap.
static int check_heap(int count, char **words, char **environment) {
    static unsigned short *chunks[SIZES * EACH];
    (void)count, (void)words, (void)environment;
    for (int i = 0; i < SIZES * EACH; i++) {
        size_t length = 8 * (i / EACH) + 4;
        chunks[i] = malloc(2 * length);
        while (length--) chunks[i][length] = i;
    }
    for (int i = 0; i < SIZES * EACH; i++) {
        for (size_t length = 8 * (i / EACH) + 4; length--;)
            if (chunks[i][length] != i) _exit(1);
        free(chunks[i]);
    }
    malloc_trim(0);
    _exit(SOUND);
}

int __libc_start_main(void *main, int count, char **words, void *init, void *fini, void *loader, void *stack) {
    int (*real)(void *, int, char **, void *, void *, void *, void *) = dlsym(RTLD_NEXT, "__libc_start_main");
    (void)main;
    return real(check_heap, count, words, init, fini, loader, stack);
}

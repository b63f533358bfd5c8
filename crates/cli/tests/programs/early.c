// With -DLIBRARY, a library whose constructor runs before tasio's. Without, a program that checks what it left.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <assert.h>
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#ifdef LIBRARY
int early_socket;
void *early_write;

__attribute__((constructor)) static void start(void) {
    void *volatile chunks[7];
    for (int i = 0; i < 7; i++) chunks[i] = malloc(24);
    for (int i = 0; i < 7; i++) free(chunks[i]);
    early_write = dlsym(RTLD_NEXT, "write");
    early_socket = socket(AF_INET, SOCK_STREAM, 0);
    assert(!dlopen("libabsent.so", RTLD_NOW));
}

long write_from_library(int fd) {
    return write(fd, "x", 1);
}
#else
extern int early_socket;
extern long (*early_write)(int, const void *, size_t);

int main(void) {
    const char *error = dlerror();
    assert(error && strstr(error, "libabsent.so"));
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    int server = socket(AF_INET, SOCK_STREAM, 0);
    assert(!bind(server, (void *)&address, sizeof address) && !listen(server, 1));
    assert(!getsockname(server, (void *)&address, &(socklen_t){sizeof address}));
    assert(!connect(early_socket, (void *)&address, sizeof address));
    int far = accept(server, NULL, NULL);
    long (*by_handle)(int, const void *, size_t) = dlsym(dlopen("libc.so.6", RTLD_NOW), "write");
    long (*deeply_bound)(int) = dlsym(dlopen("./libdeep.so", RTLD_NOW | RTLD_DEEPBIND), "write_from_library");
    assert(early_write(early_socket, "e", 1) == 1 && by_handle(early_socket, "h", 1) == 1);
    assert(deeply_bound(early_socket) == 1);
    char bytes[4] = "";
    assert(recv(far, bytes, 3, MSG_WAITALL) == 3 && !strcmp(bytes, "ehx"));
}
#endif

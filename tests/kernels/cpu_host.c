/* Runs the native library in a process of its own, for a sanitizer or an emulator. A request is a
 * function's name, buffers (the first is its argument) and the places in them that hold pointers.
 * The answer is the error and the buffers. Each buffer is allocated at its exact size. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int64_t number(void) {
    int64_t value;
    if (fread(&value, sizeof value, 1, stdin) != 1)
        exit(0);
    return value;
}

static char *bytes(int64_t *size) {
    char *data = malloc(*size = number());
    if ((int64_t)fread(data, 1, *size, stdin) != *size)
        exit(1);
    return data;
}

static void serve(void) {
    int64_t length, count = number(), sizes[count];
    char *name = bytes(&length), *buffers[count];
    for (int64_t i = 0; i < count; i++)
        buffers[i] = bytes(&sizes[i]);
    for (int64_t left = number(); left; left--) {
        int64_t holder = number(), place = number(), target = number(), offset = number();
        ((char **)buffers[holder])[place] = buffers[target] + offset;
    }
    const char *(*entry)(void *) = dlsym(RTLD_DEFAULT, name), *error = entry(buffers[0]);
    printf("%s\n", error ? error : "");
    for (int64_t i = 0; i < count; i++) {
        fwrite(buffers[i], 1, sizes[i], stdout);
        free(buffers[i]);
    }
    free(name);
    fflush(stdout);
}

int main(void) {
    for (;;)
        serve();
}

// Settings, refusals and the trace.
#include <fcntl.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "dc.h"

unsigned setting(const char *variable) {
    const char *text = getenv(variable);
    return text ? strtoul(text, NULL, 10) : 0;
}

void report_refusal(const char *rule) {
    fprintf(stderr, "DC stand-in: refused, because %s\n", rule);
    errno = EINVAL;
}

void trace(const char *call, const char *fields, ...) {
    const char *path = getenv("DC_STAND_IN_TRACE");
    if (!path) {
        return;
    }
    int callers_errno = errno;
    char thread[16] = "";
    pthread_getname_np(pthread_self(), thread, sizeof thread);

    char further[256];
    va_list values;
    va_start(values, fields);
    vsnprintf(further, sizeof further, fields, values);
    va_end(values);

    // One write to a file in append mode, so that the lines of several threads do not mix.
    int file = open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600);
    dprintf(file, "{\"call\": \"%s\", \"thread\": \"%s\"%s}\n", call, thread, further);
    close(file);
    errno = callers_errno;
}

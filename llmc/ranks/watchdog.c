#include "watchdog.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "../base/clock.h"
#include "../base/fail.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int limit;
static double began; // 0 if there is no wait
static char awaited[1024];
static void (*poll)(void);

static void *watch(void *unused) {
    while (true) {
        usleep(100000);
        pthread_mutex_lock(&lock);
        if (began && poll) poll();
        if (began && seconds_now() - began > limit)
            fail(EXIT_BAD_INPUT,
                 "gave up after %d s of waiting for %s. A rank has not started, has ended or cannot be "
                 "reached: see each one's output. If they are only slow, raise --timeout.",
                 limit, awaited);
        pthread_mutex_unlock(&lock);
    }
    return unused;
}

void watchdog_start(int seconds) {
    pthread_mutex_lock(&lock);
    pthread_t thread;
    int error = limit ? 0 : pthread_create(&thread, NULL, watch, NULL);
    if (error) fail(EXIT_DEVICE, "cannot start a thread: %s. Lower --threads.", strerror(error));
    limit = seconds;
    began = 0;
    pthread_mutex_unlock(&lock);
}

static void expect(bool anew, const char *what, va_list arguments) {
    pthread_mutex_lock(&lock);
    if (anew || !began) began = seconds_now();
    vsnprintf(awaited, sizeof awaited, what, arguments);
    pthread_mutex_unlock(&lock);
}

void watchdog_expect(const char *what, ...) {
    va_list arguments;
    va_start(arguments, what);
    expect(true, what, arguments);
    va_end(arguments);
}

void watchdog_still_expect(const char *what, ...) {
    va_list arguments;
    va_start(arguments, what);
    expect(false, what, arguments);
    va_end(arguments);
}

void watchdog_relax(void) {
    pthread_mutex_lock(&lock);
    began = 0;
    pthread_mutex_unlock(&lock);
}

void watchdog_poll(void (*check)(void)) {
    pthread_mutex_lock(&lock);
    poll = check;
    pthread_mutex_unlock(&lock);
}

#include "stop_signal.h"

#include <signal.h>
#include <stddef.h>

// mpirun passes on only SIGUSR1 without killing. SIGPIPE follows a Ctrl-C that has also ended "| tee".
static const int signals[] = {SIGINT, SIGTERM, SIGHUP, SIGUSR1, SIGPIPE};

static volatile sig_atomic_t received;

static void note(int number) {
    if (!received) received = number;
}

void stop_signals_defer(bool defer) {
    for (size_t i = 0; i < sizeof signals / sizeof *signals; i++) {
        struct sigaction present;
        sigaction(signals[i], NULL, &present);
        if (signals[i] == SIGHUP && present.sa_handler == SIG_IGN) continue; // under nohup
        sigaction(signals[i],
                  &(struct sigaction){.sa_handler = defer ? note : SIG_DFL, .sa_flags = SA_RESTART}, NULL);
    }
}

int stop_signal(void) { return received; }

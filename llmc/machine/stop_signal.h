// Lets a run finish its step and save when it is told to stop.
#pragma once

#include <stdbool.h>

// While they are deferred, SIGINT, SIGTERM, SIGHUP, SIGUSR1 and SIGPIPE are only noted.
void stop_signals_defer(bool defer);

// The first that came, or 0.
int stop_signal(void);

// The JSON events of --converse. `line` counts the lines of standard input, from 0.
#pragma once

#include <stdbool.h>

void report_reply_token(int line, int token);
void report_reply_end(int line, int tokens, int cached, bool stopped, double seconds);

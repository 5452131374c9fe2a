#include "reply_report.h"

#include "report.h"

void report_reply_token(int line, int token) {
    fprintf(report_stream(), "{\"event\":\"token\",\"line\":%d,\"token\":%d}\n", line, token);
}

void report_reply_end(int line, int tokens, int cached, bool stopped, double seconds) {
    fprintf(report_stream(),
            "{\"event\":\"reply\",\"line\":%d,\"tokens\":%d,\"cached\":%d,\"stopped\":%s,\"ms\":%.3f}\n",
            line, tokens, cached, stopped ? "true" : "false", 1e3 * seconds);
}
